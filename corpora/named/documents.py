"""Corpora that take a row's text much as it is: documents, and P3's prompted tasks."""

import re
from functools import lru_cache

from tokenmill.corpora.base import Document, DocumentReader, Prompted, PromptReader
from tokenmill.corpora.state import state_of, traits
from tokenmill.workers.inputs.formats.row_format import Row
from tokenmill.workers.outcomes import as_text, optional_text, required, required_text, source_of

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
