"""The base of the built-in corpora in which a row is one text with no prompt."""

from typing import Any, NamedTuple

from tokenmill.corpora.base import PromptReader
from tokenmill.workers.filters.sampling import is_drawn


class Dropped(NamedTuple):
    reason: str
    source: str | None = None


Selection = tuple[str, str | None] | Dropped


class DocumentReader(PromptReader):
    """A subclass only picks the text and its source, which leaves the pipeline free to tokenize a batch at once."""

    def process_line(self, data: Any, tokenizer: Any, tokenize: bool) -> Any:
        selection = self._select(data)
        if isinstance(selection, Dropped):
            return self.drop(*selection)
        text, source = selection
        sample = [self.process_sample("", tokenizer, tokenize)], [self.process_sample(text, tokenizer, tokenize)]
        return sample if source is None else (*sample, source)

    @property
    def _plain_key(self) -> str | None:
        """The key whose value, if it is a string and not empty, `_select` gives unchanged and with no source."""
        return None

    def _select(self, data: Any) -> Selection:
        raise NotImplementedError

    def _is_sampled_out(self, text: str, source: str, own_rate: float = 1) -> bool:
        """The corpus's own draw or, to save the work of tokenizing, the one that `--sample` would make later."""
        rates = self._options.sample
        if source in rates and type(self).process_line is not DocumentReader.process_line:
            return False  # the sample may turn out to be another text, and would then face two draws
        rate = rates.get(source, own_rate)
        return rate < 1 and not is_drawn(text.encode(), rate, self._options.seed)

    @staticmethod
    def _if_longer(text: str, than_chars: int) -> Selection:
        return (text, None) if len(text) > than_chars else Dropped("too_short" if text else "empty")
