"""English web corpora."""

from typing import Any

from tokenmill.corpora.document_reader import DocumentReader, Dropped, Selection
from tokenmill.corpora.fields import optional_text, required_text
from tokenmill.workers.filters.language import check_language, is_language, load_language_model


class OpenWebText(DocumentReader):
    """`text`, if over 100 characters and English. Needs --lang-model."""

    _keys = ("text",)
    model: Any = None
    _filters_language = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self._options.lang_model:
            self.model = load_language_model(self._options.lang_model)

    def _select(self, data: Any) -> Selection:
        text = required_text(data, "text")
        selection, options = self._if_longer(text, 100), self._options
        if isinstance(selection, Dropped) or self._deferred_language_model is not None:
            return selection
        is_kept = is_language(self.model, text, options.lang or "en", options.lang_chars)
        return selection if is_kept else Dropped("language")

    @property
    def _deferred_language_model(self) -> Any:
        has_cheaper_filters = self._options.sample or self._options.min_tokens
        return self.model if has_cheaper_filters and type(self).process_line is OpenWebText.process_line else None

    def _check_ready(self) -> None:
        # Not in `__init__`, because a subclass written for GLM sets its own model after calling that.
        if self.model is not None or type(self).process_line is OpenWebText.process_line:
            check_language(self.model, self._options.lang or "en")


class CCNews(DocumentReader):
    """`title`, `description` and `maintext`, if over 100 characters together."""

    _keys = ("maintext", "title", "description")

    def _select(self, data: Any) -> Selection:
        title, description, body = (optional_text(data, key) for key in ("title", "description", "maintext"))
        headings = [title] if body.startswith(description) else [title, description]
        return self._if_longer("".join(heading.strip() + " " for heading in headings if heading) + body, 100)


class Pile(DocumentReader):
    """`text` by `meta.pile_set_name`, with seven sources left out and three down-sampled."""

    _keys = ("text", "meta.pile_set_name")
    filtered_sources = [
        "Github",
        "StackExchange",
        "DM Mathematics",
        "Ubuntu IRC",
        "EuroParl",
        "YoutubeSubtitles",
        "Enron Emails",
    ]
    downsample_sources = {"PubMed Central": 0.3, "ArXiv": 0.3, "FreeLaw": 0.3}

    def _select(self, data: Any) -> Selection:
        source, text = optional_text(data, "meta.pile_set_name"), optional_text(data, "text")
        if not source:
            return Dropped("no_source")
        if not text:
            return Dropped("empty", source)
        if source in self.filtered_sources and source not in self._options.sample:
            return Dropped("filtered_source", source)
        if self._is_sampled_out(text, source, self.downsample_sources.get(source, 1)):
            return Dropped("downsampled", source)
        return text, source

    def drop(self, reason: str, source: str | None = None) -> Any:
        """Three values, which a subclass written for GLM unpacks."""
        return *super().drop(reason, source), None
