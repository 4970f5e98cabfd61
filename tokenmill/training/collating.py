"""The batch that keeps documents apart in transformers' models."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from tokenmill.core.columns import places_within
from tokenmill.core.samples import UNTRAINED_LABEL


def collate(rows: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """Join rows of a mix or of a Parquet export into one row of tensors, for `model(**batch)`.

    Eager attention and SDPA find the documents by `position_ids`, but only with no cache and no attention mask.
    Flash attention takes their offsets, and layers with a convolution take `seq_idx`.
    """
    import torch

    rows = list(rows)
    ids, labels = (np.concatenate([row[key] for row in rows]).astype(np.int64) for key in ("input_ids", "labels"))
    positions = np.concatenate(list(map(_positions, rows))).astype(np.int64)
    is_start = positions == 0
    labels[is_start] = UNTRAINED_LABEL  # or the document before would predict them
    offsets = np.append(np.flatnonzero(is_start), len(ids)).astype(np.int32)
    documents = is_start.cumsum(dtype=np.int32) - 1
    columns = {"input_ids": ids, "labels": labels, "position_ids": positions, "seq_idx": documents}
    return {
        **{name: torch.from_numpy(column[None]) for name, column in columns.items()},
        **dict.fromkeys(["cu_seq_lens_q", "cu_seq_lens_k"], torch.from_numpy(offsets)),
        **dict.fromkeys(["max_length_q", "max_length_k"], int(np.diff(offsets).max(initial=0))),
        "use_cache": False,
    }


def _positions(row: Mapping[str, Any]) -> Any:
    if row.get("position_ids") is not None:
        return row["position_ids"]
    return places_within(np.asarray(row.get("seq_lengths", [len(row["input_ids"])]), np.int64))
