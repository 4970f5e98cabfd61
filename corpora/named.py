"""The built-in corpora, apart from conversations. `tokenmill corpora` shows the first line of each one's docstring."""

import re
from functools import lru_cache, partial
from typing import Any

from tokenmill.core.errors import BadRow
from tokenmill.core.settings import LANGUAGE
from tokenmill.corpora.base import Document, DocumentReader, MaskReader, Prompted, PromptReader
from tokenmill.corpora.state import overrides, state_of, traits
from tokenmill.workers.filters.classify import Classify, is_language, load_model, required_model
from tokenmill.workers.filters.filter import is_drawn
from tokenmill.workers.inputs.formats.row_format import Row
from tokenmill.workers.outcomes import as_text, describe, lookup, optional_text, required, required_text, source_of
from tokenmill.workers.tokenizers.ids import TokenIds
from tokenmill.workers.tokenizers.loading import encode_with

TASKS = """
    adversarial_qa ag_news ai2_arc_ARC_Challenge ai2_arc_ARC_Easy amazon_polarity anli app_reviews cnn_dailymail_3.0.0
    common_gen cos_e_v1.11 cosmos_qa dbpedia_14 dream duorc_ParaphraseRC duorc_SelfRC gigaword glue_mrpc glue_qqp
    hellaswag imdb kilt_tasks_hotpotqa multi_news openbookqa_main paws_labeled_final piqa qasc quail quarel quartz
    quoref race_high race_middle ropes rotten_tomatoes samsum sciq social_i_qa squad_v2 super_glue_boolq super_glue_cb
    super_glue_copa super_glue_multirc super_glue_record super_glue_rte super_glue_wic super_glue_wsc trec trivia_qa
    web_questions wiki_bio wiki_hop wiki_qa winogrande_winogrande wiqa xsum yelp_review_full
""".split()  # noqa: SIM905


@traits(flags=("text_key", "source_key"), takes_bare_text=True)
class Text(DocumentReader):
    """Any text, unchanged: `--text-key` of each row, or each line of a .txt file."""

    COLUMNS = ("text",)

    def document(self, row: Row) -> Document:
        settings = state_of(self).settings
        if isinstance(row, str):
            columns = state_of(self).context.format.folder_columns
            return (row, source_of(dict(columns), settings.source_key)) if settings.source_key else row
        key = settings.text_key or "text"
        text = row.get(key) if type(row) is dict else None
        if type(text) is not str:  # the usual row needs none of these calls
            text = as_text(required(row, key, "Name the text's key with --text-key."), key)
        return (text, source_of(row, settings.source_key)) if settings.source_key else text


@traits(flags=("source_key",), takes_bare_text=True)
class Stored(PromptReader):
    """The samples of a store, unchanged. It takes the place of `text` where the inputs are stores."""

    reserve_punct = True

    def process_line(self, data: Row, tokenizer: object, tokenize: bool) -> Prompted:
        prompt, text = (self.process_sample(each, tokenizer, tokenize) for each in (data.prompt, data.text))
        key = state_of(self).settings.row_source_key
        return [prompt], [text], key and source_of(data, key)


@traits(keeps_empty=True)
class wikipedia(DocumentReader):
    """`text`, even if empty."""

    COLUMNS = ("text",)
    reserve_punct = False

    def document(self, row: Row) -> Document:
        text = required(row, "text")
        return self.drop("empty") if text is None else as_text(text, "text")


class WikiExtractor(DocumentReader):
    """An article of either WikiExtractor mode on one line, without its title."""

    COLUMNS = ("text", "title")

    def document(self, row: Row) -> Document:
        lines = re.split(r"\r\n?|\n", required_text(row, "text"))
        if lines[0] == optional_text(row, "title"):
            del lines[0]
        return " ".join(filter(None, map(str.rstrip, lines)))


class Stories(DocumentReader):
    """`text`, if present and not empty."""

    COLUMNS = ("text",)
    reserve_punct = False

    def document(self, row: Row) -> Document:
        return optional_text(row, "text")


class TestDataset(PromptReader):
    """`prompt`, untrained, and `text`."""

    COLUMNS = ("text", "prompt")
    __test__ = False  # or pytest collects it from any test module that imports it

    def process_line(self, data: Row, tokenizer: object, tokenize: bool) -> Prompted:
        prompt, text = required_text(data, "prompt"), required_text(data, "text")
        if data["text"] is None:
            return self.drop("empty")
        return [self.process_sample(prompt, tokenizer, tokenize)], [self.process_sample(text, tokenizer, tokenize)]


class BertData(DocumentReader):
    """Each line of plain text."""

    COLUMNS = ("text",)
    reserve_punct = False
    is_json = False

    def document(self, row: Row) -> Document:
        return row if isinstance(row, str) else required_text(row, "text")  # a table's row


class BertBaseData(BertData):
    """Each line of plain text."""


class BertLargeData(BertData):
    """Each line of plain text."""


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
        return _if_longer(self, text, 100)


class CCNews(DocumentReader):
    """`title`, `description` and `maintext`, if over 100 characters together."""

    COLUMNS = ("maintext", "title", "description")
    reserve_punct = False

    def document(self, row: Row) -> Document:
        title, description, body = (optional_text(row, key) for key in ("title", "description", "maintext"))
        headings = [title] if body.startswith(description) else [title, description]
        return _if_longer(self, "".join(heading.strip() + " " for heading in headings if heading) + body, 100)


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


class zhihu(PromptReader):
    """An answer over 100 characters or with over 1,000 votes, prompted by its question."""

    COLUMNS = ("ans-content", "ans-up-num", "q_title", "q-content", "user-signature")
    reserve_punct = True
    qtitle_prefix = "问题："
    qcontent_prefix = "问题描述："
    user_prefix = "回答用户："
    answer_prefix = " 回答："

    def process_line(self, data: Row, tokenizer: object, tokenize: bool) -> Prompted:
        answer = optional_text(data, "ans-content")
        if (len(answer) <= 100 and _votes(data) <= 1000) or data.get("ans-content") is None:
            return self.drop("too_short" if answer else "empty")
        prompt = (
            f"{self.qtitle_prefix}{required_text(data, 'q_title')}"
            f"{self.qcontent_prefix}{self.trim_field(optional_text(data, 'q-content'), 100)}"
            f"{self.user_prefix}{optional_text(data, 'user-signature')}{self.answer_prefix}"
        )
        return [self.process_sample(prompt, tokenizer, tokenize)], [self.process_sample(answer, tokenizer, tokenize)]


def _votes(data: Row) -> int:
    votes = lookup(data, "ans-up-num") or 0
    try:
        return int(votes)
    except (TypeError, ValueError, OverflowError):
        raise BadRow("wrong_type", f"its 'ans-up-num' is {votes!r:.40}, not a number or digits.") from None


class zhidao(PromptReader):
    """The best answer if over 10 characters and each other over 100, prompted by their question."""

    COLUMNS = ("title", "content", "best_answer.content", "other_answers")
    reserve_punct = True
    qtitle_prefix = "问题："
    qcontent_prefix = "问题描述："
    answer_prefix = "回答："

    def process_line(self, data: Row, tokenizer: object, tokenize: bool) -> Prompted:
        if lookup(data, "title") is None:
            return self.drop("no_title")
        others = lookup(data, "other_answers") or []
        if not isinstance(others, list):
            raise BadRow("wrong_type", f"its 'other_answers' is {describe(others)}, not an array.")
        best = optional_text(data, "best_answer.content")
        answers = [best] if len(best) > 10 else []
        answers += [answer for other in others if len(answer := optional_text(other or {}, "content")) > 100]
        if not answers:
            return self.drop("too_short")
        question = (
            f"{self.qtitle_prefix}{optional_text(data, 'title')}"
            f"{self.qcontent_prefix}{self.trim_field(optional_text(data, 'content'), 100)}{self.answer_prefix}"
        )
        prompt = self.process_sample(question, tokenizer, tokenize)
        return [prompt] * len(answers), [self.process_sample(answer, tokenizer, tokenize) for answer in answers]


class baike(DocumentReader):
    """`title`, `abstract` and `content`, if not all empty."""

    COLUMNS = ("content", "title", "abstract")

    def document(self, row: Row) -> Document:
        return "".join(optional_text(row, key) for key in ("title", "abstract", "content"))


class WuDaoCorpus(DocumentReader):
    """`title` and `content` of each of a file's `RECORDS`, if over 100 characters together."""

    COLUMNS = ("content", "title")
    is_json = False
    split_row = False

    def document(self, row: Row) -> Document:
        title = optional_text(row, "title")
        return _if_longer(self, (title.strip() + " " if title else "") + optional_text(row, "content"), 100)


class AdvertiseGen(DocumentReader):
    """`content` and `summary`, with nothing between."""

    COLUMNS = ("content", "summary")

    def document(self, row: Row) -> Document:
        return required_text(row, "content") + required_text(row, "summary")


class KeyReader(MaskReader):
    """Parallel `key` and `content` lists: a summary of the keys, and each key followed by its trained content.

    `process_line` returns `(summary, summary_mask), (text, text_mask)`. A mask is a list of run lengths, which
    alternate untrained and trained.
    """

    COLUMNS = ("key", "content")

    def process_line(self, data: Row, tokenizer: Any, tokenize: bool) -> tuple[tuple[TokenIds, list[int]], ...]:
        keys, contents = _strings(data, "key"), _strings(data, "content")
        if len(keys) != len(contents):
            raise BadRow("wrong_type", f"it has {len(keys)} keys and {len(contents)} contents, which must pair up.")
        state_of(self).notes.prompt = "\n".join(keys)
        end_of_piece = tokenizer.get_command("eop").Id
        encode = partial(encode_with, tokenizer, parse_special_tokens=type(self).parse_special_tokens)
        summary, text = encode("Summary: "), TokenIds.of(())
        prefix_length = len(summary)
        text_mask = []
        for position, (key, content) in enumerate(zip(keys, contents, strict=True)):
            key_ids = encode(" " + key if position else key)
            content_ids = encode(" " + content)
            content_ids.append(end_of_piece)
            summary += key_ids
            text += key_ids + content_ids
            text_mask += [len(key_ids), len(content_ids)]
        return (summary, [prefix_length, len(summary) - prefix_length]), (text, text_mask)


def _strings(data: Row, key: str) -> list[str]:
    values = required(data, key)
    if not (isinstance(values, list) and all(isinstance(value, str) for value in values)):
        raise BadRow("wrong_type", f"its {key!r} is not a list of strings.")
    return values


@lru_cache(maxsize=4096)
def task_of(file_name: str) -> str | None:
    return max(filter(file_name.startswith, TASKS), key=len, default=None)


@traits(optional_keys=("task_name_with_prompt",))
class P3(PromptReader):
    """`input`, untrained, and `output`. The source is the task."""

    reserve_punct = True
    COLUMNS = ("input", "output", "task_name_with_prompt")

    def process_line(self, data: Row, tokenizer: object, tokenize: bool) -> Prompted:
        prompt, text = required_text(data, "input"), required_text(data, "output")
        name = optional_text(data, "task_name_with_prompt") or state_of(self).context.file_name
        task = task_of(name) or "unknown"
        if not (prompt.strip() and text.strip()):
            return self.drop("empty", task)
        prompt, text = self.process_sample(prompt, tokenizer, tokenize), self.process_sample(text, tokenizer, tokenize)
        return [prompt], [text], task


def _if_longer(reader: DocumentReader, text: str, than_chars: int) -> Document:
    """Return the text, or drop it if it is too short."""
    return text if len(text) > than_chars or not text else reader.drop("too_short")
