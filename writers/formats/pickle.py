"""A pickled list of lists of ids. The opcodes are written directly, or the whole list would have to be in memory."""

import pickle
from collections.abc import Sequence

import numpy as np

from tokenmill.core.columns import Column, prefixed, suffixed
from tokenmill.writers.formats.format import ExportFormat, OutputFile, Target
from tokenmill.writers.store.field import LIST_HEADER, pickled_ints


def write(target: Target, outputs: Sequence[OutputFile]) -> None:
    with target.appending(target.path) as file:
        file.append(LIST_HEADER)
        for rows in outputs[0].batches:
            ints, count = pickled_ints(rows.ids.data), len(rows.ids.lengths)
            lists = Column(ints.view(np.uint8), rows.ids.lengths * ints.itemsize)
            lists = suffixed(
                prefixed(lists, _each(pickle.EMPTY_LIST + pickle.MARK, count)), _each(pickle.APPENDS, count)
            )
            file.append(pickle.MARK + lists.data.tobytes() + pickle.APPENDS)
        file.append(pickle.STOP)


def _each(opcodes: bytes, count: int) -> Column:
    return Column(np.frombuffer(opcodes * count, np.uint8), np.full(count, len(opcodes)))


FORMAT = ExportFormat("pickle", write, pads=False, max_shards=1, suffixes=(".pkl", ".pickle"))
