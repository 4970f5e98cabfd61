"""English web corpora."""

from typing import Any

from tokenmill.core.settings import LANGUAGE
from tokenmill.corpora.base import Document, DocumentReader, if_longer
from tokenmill.corpora.state import overrides, state_of, traits
from tokenmill.workers.filters.classify import Classify, is_language, load_model, required_model
from tokenmill.workers.filters.filter import is_drawn
from tokenmill.workers.inputs.formats.row_format import Row
from tokenmill.workers.outcomes import optional_text, required_text


def _prepare_language(reader: "OpenWebText") -> None:
    # This is not in `__init__`, because a subclass written for GLM sets its own model after calling that.
    state, is_plain = state_of(reader), not overrides(reader, "process_line", "document")
    # As a filter, it judges a batch at a time, and after the cheaper ones. But a reader's own writers allow none.
    if is_plain and (state.has_input or state.settings.sample or state.settings.min_tokens):
        state.prepared = required_model(reader.model)
    elif is_plain or reader.model is not None:
        Classify(LANGUAGE, required_model(reader.model), state.settings, None)  # which checks the labels


@traits(filters_language=True, prepare=_prepare_language)
class OpenWebText(DocumentReader):
    """`text`, if over 100 characters and English. Needs --lang-model."""

    COLUMNS = ("text",)
    reserve_punct = False
    model: Any = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        model_name = state_of(self).settings.lang_model
        if model_name:
            self.model = load_model(model_name)

    def document(self, row: Row) -> Document:
        state, text = state_of(self), required_text(row, "text")
        if len(text) > 100 and not (state.prepared or is_language(self.model, text, state.settings)):
            return self.drop("language")
        return if_longer(self, text, 100)


class CCNews(DocumentReader):
    """`title`, `description` and `maintext`, if over 100 characters together."""

    COLUMNS = ("maintext", "title", "description")
    reserve_punct = False

    def document(self, row: Row) -> Document:
        title, description, body = (optional_text(row, key) for key in ("title", "description", "maintext"))
        headings = [title] if body.startswith(description) else [title, description]
        return if_longer(self, "".join(heading.strip() + " " for heading in headings if heading) + body, 100)


class Pile(DocumentReader):
    """`text` by `meta.pile_set_name`, with seven sources left out and three down-sampled."""

    COLUMNS = ("text", "meta.pile_set_name")
    reserve_punct = False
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

    def document(self, row: Row) -> Document:
        source, text = optional_text(row, "meta.pile_set_name"), optional_text(row, "text")
        if not source:
            return self.drop("no_source")
        settings = state_of(self).settings
        if text and source not in settings.sample:  # which takes the place of the corpus's own choice
            if source in self.filtered_sources:
                return self.drop("filtered_source", source)
            rate = self.downsample_sources.get(source, 1)
            if rate < 1 and not is_drawn(text.encode(), rate, settings.seed):
                return self.drop("downsampled", source)
        return text, source

    def drop(self, reason: str, source: str | None = None) -> Any:
        """Return three values, since a subclass written for GLM unpacks as many."""
        return *super().drop(reason, source), None
