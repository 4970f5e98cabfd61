"""What a selection is asked to remove, checked and read before any work."""

import operator
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from tokenmill.core.errors import UsageError
from tokenmill.core.settings import Settings, StrPath, flag_of, row_settings
from tokenmill.core.urls import local_path
from tokenmill.writers.selection.criteria import Criterion, ListedIds, NotKept
from tokenmill.writers.selection.passes import Selection
from tokenmill.writers.selection.stock import Stock
from tokenmill.writers.store.identity import SelectionRecord

MAX_NGRAM = 1000


@dataclass(frozen=True, kw_only=True)
class Request:
    """The arguments of `select`. `corpus` and `reading` say how the inputs of `drop_overlap` are read."""

    dedup: bool
    drop_ids: Sequence[StrPath]
    drop_overlap: object
    ngram: int
    keep: object
    tokenizer: object
    corpus: Any
    reading: Settings

    def __post_init__(self) -> None:
        if not (self.dedup or self.drop_ids or self.drop_overlap is not None or self.keep is not None):
            raise UsageError("Say what to remove: --dedup, --drop-ids, --drop-overlap or --keep. To copy, use merge.")
        for path in self.drop_ids:
            if not (isinstance(path, str | os.PathLike) and local_path(path).exists()):
                raise UsageError(f"There is no file {path}. --drop-ids takes a file with an id on each line.")
        if not 1 <= self.ngram <= MAX_NGRAM:
            raise UsageError(f"--ngram is from 1 to {MAX_NGRAM:,}.")

    def prepare(self, stock: Stock) -> tuple[Selection, SelectionRecord]:
        """Return the selection, and its record for the manifest. The list of ids is the first criterion."""
        criteria: list[Criterion] = []
        record = SelectionRecord([store.path.name for store in stock.stores], {}, self.dedup, self.keep is not None)
        if self.drop_ids:
            if without := next((store for store in stock.stores if not store.has_row_ids), None):
                raise UsageError(
                    f"{without.path} has no ids, so --drop-ids can match nothing in it. Build it again with --id-key."
                )
            criteria.append(ListedIds(self.drop_ids))
            record.drop_ids = [str(os.fspath(path)) for path in self.drop_ids]
        if self.keep is not None:
            criteria.append(NotKept(self.keep, len(stock)))
        if self.drop_overlap is not None:
            from tokenmill.selecting.held_out import overlap_with, tokenizer_of

            tokenizer = tokenizer_of(stock.stores[0], self.tokenizer)
            overlap, record.drop_overlap = overlap_with(
                self.drop_overlap, self.corpus, self.reading, tokenizer, self.ngram
            )
            criteria.append(overlap)
            record.ngram = self.ngram
        return Selection(stock, criteria, self.dedup, _unknown_id(stock)), record


def request_for(
    dedup: bool = False,
    drop_ids: StrPath | Iterable[StrPath] = (),
    drop_overlap: object = None,
    ngram: int = 13,
    keep: object = None,
    tokenizer: object = None,
    corpus: object = "text",
    workers: int | None = None,
    **options: object,
) -> Request:
    """Check the keywords of `select`."""
    drop_overlap = None if isinstance(drop_overlap, list | tuple) and not drop_overlap else drop_overlap
    if drop_overlap is None and (options or tokenizer is not None or corpus != "text" or ngram != 13):
        given = flag_of(next(iter(row_settings(options)), "ngram, --tokenizer or --corpus"))
        raise UsageError(f"{given} is about the texts of --drop-overlap, and none is named.")
    return Request(
        dedup=dedup,
        drop_ids=[drop_ids] if isinstance(drop_ids, str | os.PathLike) else list(drop_ids),
        drop_overlap=drop_overlap,
        ngram=operator.index(ngram),
        keep=keep,
        tokenizer=tokenizer,
        corpus=corpus,
        reading=Settings(tokenize=False, workers=workers, quiet=True, **row_settings(options)),
    )


def _unknown_id(stock: Stock) -> int | None:
    """Return the id of the unknown token, if the stores have counted any."""
    path = stock.stores[0].tokenizer_path
    if not (path and stock.manifest.statistics.unknown_tokens):
        return None
    from tokenmill.workers.tokenizers.loading import load_tokenizer

    return load_tokenizer(path, engine="reference").unknown_id
