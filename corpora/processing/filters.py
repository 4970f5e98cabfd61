"""The filters that work with any corpus: `--sample`, `--max-tokens`, `--min-tokens` and `--lang`."""

from array import array
from itertools import accumulate

from tokenmill.core.errors import UsageError
from tokenmill.corpora.base import DataReader
from tokenmill.corpora.processing.encoding import Sample
from tokenmill.workers.filters.language import check_language, is_language, load_language_model
from tokenmill.workers.filters.sampling import is_drawn


class Filters:
    """Made before the fork, so that the workers share one language model."""

    def __init__(self, reader: DataReader) -> None:
        self._options = options = reader._options
        self._tokenizer = reader.tokenizer
        self._language = None if reader._filters_language else options.lang
        self._model = reader._deferred_language_model
        if (options.min_tokens or options.max_tokens) and not reader.tokenize:
            raise UsageError("--min-tokens and --max-tokens count tokens, so they cannot go with --no-tokenize.")
        if options.lang_model and not (options.lang or reader._filters_language):
            raise UsageError("--lang-model needs --lang, the label of the language to keep, such as en.")
        if options.lang_chars and not (options.lang or reader._filters_language):
            raise UsageError("--lang-chars needs --lang, the label of the language to keep, such as en.")
        if self._model is not None:
            self._language = options.lang or "en"
        elif self._language:
            self._model = load_language_model(options.lang_model) if options.lang_model else None
            check_language(self._model, self._language)

    def __bool__(self) -> bool:
        return bool(self._options.sample or self._options.min_tokens or self._options.max_tokens or self._language)

    def apply(self, sample: Sample, source: str) -> Sample | str:
        """The sample, or a new one if it is cut, or why it is dropped. The cheapest rule goes first."""
        options = self._options
        if source in options.sample and not is_drawn(sample.content, options.sample[source], options.seed):
            return "downsampled"
        length = len(sample.prompt) + len(sample.text)
        if options.max_tokens and length > options.max_tokens:
            sample = _cut(sample, int(options.max_tokens))
            if not (sample.text if sample.mask is None else any(sample.mask[1::2])):
                return "max_tokens"
        if length < options.min_tokens:
            return "min_tokens"
        if self._language and not is_language(self._model, self._text_of(sample), self._language, options.lang_chars):
            return "language"
        return sample

    def _text_of(self, sample: Sample) -> str:
        if sample.source_text is not None:
            return sample.source_text
        if not hasattr(self._tokenizer, "DecodeIds"):
            raise UsageError("--lang needs a sample's text: use process_sample, or a tokenizer that has DecodeIds.")
        return str(self._tokenizer.DecodeIds([*sample.prompt, *sample.text]))


def _cut(sample: Sample, length: int) -> Sample:
    """It keeps its text and so its hash: the split of a sample must not depend on a tokenizer."""
    mask = sample.mask
    if mask is not None:
        starts = accumulate(mask, initial=0)
        mask = array(
            "i", [min(run, length - start) for run, start in zip(mask, starts, strict=False) if start < length]
        )
    return sample._replace(text=sample.text[: max(length - len(sample.prompt), 0)], mask=mask)
