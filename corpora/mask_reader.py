"""The base of the corpora that write `text` and `mask`."""

from collections.abc import Mapping
from typing import Any

from tokenmill.corpora.errors import BadRow
from tokenmill.corpora.reader import DataReader


class MaskReader(DataReader):
    """`process_line` returns pairs of ids and a mask: run lengths, which alternate untrained and trained."""

    _writes_masks = True

    def tokenize_worker(self, input: Any, output: Any, info: Any, tokenizer: Any, tokenize: bool) -> None:
        for row in self._parsed_rows(input):
            result = self.process_line(row, tokenizer, tokenize)
            if any(result):
                output.put(result)
        output.put("COMPLETE")

    @staticmethod
    def write_result(data: Any, writers: Mapping[str, Any]) -> None:
        for text, mask in data:
            writers["text"].write(text)
            writers["mask"].write(mask)

    def _split(self, result: Any) -> tuple[Any, Any, str | None]:
        try:
            samples = [(text, mask) for text, mask in filter(None, result)]
        except (TypeError, ValueError):
            problem = f"{type(self).__name__}.process_line returned {result!r:.80}, not pairs of ids and a mask."
            raise BadRow("invalid_result", problem) from None
        return [text for text, _ in samples], [mask for _, mask in samples], None
