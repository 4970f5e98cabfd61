"""The formats that are read as a list of samples: a pickle, and GLM's `.scatter` folder of a store for each rank."""

import pickle
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tokenmill.core.columns import Column, bounds_of
from tokenmill.writers.formats import ExportFormat, OutputFile, Rows, Target
from tokenmill.writers.glm.lazy import LazyWriter
from tokenmill.writers.store.field import LIST_HEADER, pickled_ints


def _write_pickle(target: Target, outputs: Sequence[OutputFile]) -> None:
    """Write the opcodes directly, or the whole list would have to be in memory."""
    begin, end = pickle.EMPTY_LIST + pickle.MARK, pickle.APPENDS
    with target.appending(target.path) as file:
        file.append(LIST_HEADER)
        for rows in outputs[0].batches:
            ints = pickled_ints(rows.ids.data)
            lists = Column(ints.view(np.uint8), rows.ids.lengths * ints.itemsize).items()
            file.append(pickle.MARK + begin + (end + begin).join(lists) + end + pickle.APPENDS)
        file.append(pickle.STOP)


def _scatter_files(target: Target, number: int) -> list[Path]:
    ends = ("", ".offsets", ".len.pkl")
    return [target.path / f"{number}.lazy/{name}{end}" for name in _fields_of(target) for end in ends]


def _fields_of(target: Target) -> tuple[str, str]:
    return ("text", "mask") if target.have_runs else ("prompt", "text")


def _write_scatter(target: Target, outputs: Sequence[OutputFile]) -> None:
    names, fields_of = _fields_of(target), _text_and_mask if target.have_runs else _prompt_and_text
    for output in outputs:
        first, second = (LazyWriter(output.paths[0].parent, name, is_array=True) for name in names)
        with first, second:
            for rows in output.batches:
                for writer, column in zip((first, second), fields_of(rows), strict=True):
                    writer.field_writer.extend(column)


def _prompt_and_text(rows: Rows) -> tuple[Column, Column]:
    assert rows.trained is not None
    ids, lengths = rows.ids
    text_lengths = Column(rows.trained, lengths).sums()
    return Column(ids[~rows.trained], lengths - text_lengths), Column(ids[rows.trained], text_lengths)


def _text_and_mask(rows: Rows) -> tuple[Column, Column]:
    """Return the ids and their masks as run lengths. A row's first run is untrained, and may be empty."""
    assert rows.trained is not None
    bounds, before = bounds_of(rows.ids.lengths), np.append(False, rows.trained)
    before[bounds] = False
    changes = np.flatnonzero(before[:-1] != rows.trained)
    changes_before = changes.searchsorted(bounds)
    run_ends = np.insert(changes, changes_before[1:], bounds[1:])
    return rows.ids, Column(np.diff(run_ends, prepend=0).astype(np.int32), np.diff(changes_before) + 1)


FORMATS = [
    ExportFormat("pickle", _write_pickle, pads=False, max_shards=1, suffixes=(".pkl", ".pickle")),
    ExportFormat(
        "scatter",
        _write_scatter,
        _scatter_files,
        keeps_masks=True,
        packs=False,
        divides_by_rows=True,
        trainer_splits=True,
        suffixes=(".scatter",),
        folder="for each split",
    ),
]
