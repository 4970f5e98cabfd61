"""The filters that work with any corpus: `--sample`, `--min-tokens` and `--lang`."""

from tokenmill.corpora.language import check_language, is_language, load_language_model
from tokenmill.corpora.processing.encoding import Sample
from tokenmill.corpora.reader import DataReader
from tokenmill.corpora.sampling import is_drawn
from tokenmill.writers.errors import UsageError


class Filters:
    """Made before the fork, so that the workers share one language model."""

    def __init__(self, reader: DataReader) -> None:
        self._options = options = reader._options
        self._tokenizer = reader.tokenizer
        self._language = None if reader._filters_language else options.lang
        self._model = reader._deferred_language_model
        if options.min_tokens and not reader.tokenize:
            raise UsageError("--min-tokens counts tokens, so it cannot go with --no-tokenize.")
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
        return bool(self._options.sample or self._options.min_tokens or self._language)

    def reason_to_drop(self, sample: Sample, source: str) -> str | None:
        """The cheapest rule goes first."""
        options = self._options
        if source in options.sample and not is_drawn(sample.content, options.sample[source], options.seed):
            return "downsampled"
        if len(sample.prompt) + len(sample.text) < options.min_tokens:
            return "min_tokens"
        if self._language and not is_language(self._model, self._text_of(sample), self._language, options.lang_chars):
            return "language"
        return None

    def _text_of(self, sample: Sample) -> str:
        if sample.source_text is not None:
            return sample.source_text
        if not hasattr(self._tokenizer, "DecodeIds"):
            raise UsageError("--lang needs a sample's text: use process_sample, or a tokenizer that has DecodeIds.")
        return str(self._tokenizer.DecodeIds([*sample.prompt, *sample.text]))
