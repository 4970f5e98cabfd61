"""The reader for documents made of headings and their sections, which writes loss masks."""

from typing import Any

from tokenmill.core.errors import BadRow
from tokenmill.corpora.base import MaskReader
from tokenmill.corpora.fields import required
from tokenmill.workers.tokenizers.ids import TokenIds


class KeyReader(MaskReader):
    """Parallel `key` and `content` lists: a summary of the keys, and each key followed by its trained content.

    `process_line` returns `(summary, summary_mask), (text, text_mask)`. A mask is a list of run lengths, which
    alternate untrained and trained.
    """

    _keys = ("key", "content")

    def process_line(self, data: Any, tokenizer: Any, tokenize: bool) -> Any:
        keys, contents = _strings(data, "key"), _strings(data, "content")
        if len(keys) != len(contents):
            raise BadRow("wrong_type", f"it has {len(keys)} keys and {len(contents)} contents, which must pair up.")
        end_of_piece = tokenizer.get_command("eop").Id
        summary, text = self._encode("Summary: ", tokenizer), TokenIds.of(())
        prefix_length = len(summary)
        text_mask = []
        for position, (key, content) in enumerate(zip(keys, contents, strict=True)):
            key_ids = self._encode(" " + key if position else key, tokenizer)
            content_ids = self._encode(" " + content, tokenizer)
            content_ids.append(end_of_piece)
            summary += key_ids
            text += key_ids + content_ids
            text_mask += [len(key_ids), len(content_ids)]
        return (summary, [prefix_length, len(summary) - prefix_length]), (text, text_mask)


def _strings(data: Any, key: str) -> list[str]:
    values = required(data, key)
    if not (isinstance(values, list) and all(isinstance(value, str) for value in values)):
        raise BadRow("wrong_type", f"its {key!r} is not a list of strings.")
    return values
