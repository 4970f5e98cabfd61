"""The reader for documents made of headings and their sections, which writes loss masks."""

from functools import partial
from typing import Any

from tokenmill.core.errors import BadRow
from tokenmill.corpora.base import MaskReader
from tokenmill.corpora.state import state_of
from tokenmill.workers.inputs.formats.row_format import Row
from tokenmill.workers.outcomes import required
from tokenmill.workers.tokenizers.ids import TokenIds
from tokenmill.workers.tokenizers.loading import encode_with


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
