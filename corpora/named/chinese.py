"""Chinese corpora. They keep their punctuation."""

from tokenmill.core.errors import BadRow
from tokenmill.corpora.base import Document, DocumentReader, Prompted, PromptReader, if_longer
from tokenmill.workers.inputs.formats.row_format import Row
from tokenmill.workers.outcomes import describe, lookup, optional_text, required_text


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
        return if_longer(self, (title.strip() + " " if title else "") + optional_text(row, "content"), 100)


class AdvertiseGen(DocumentReader):
    """`content` and `summary`, with nothing between."""

    COLUMNS = ("content", "summary")

    def document(self, row: Row) -> Document:
        return required_text(row, "content") + required_text(row, "summary")
