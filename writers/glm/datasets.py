"""Map-style datasets over two loaders. A `DataLoader` needs only `len` and indexing, so torch is not imported."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tokenmill.core.samples import SampleDict, masked_sample, prompt_sample
from tokenmill.writers.glm.lazy import LazyLoader


class PromptDataset:
    """Samples of an untrained prompt and a trained text. `to_tokenize` encodes stored text as it is read."""

    def __init__(
        self, prompt_loader: Any, text_loader: Any, tokenizer: Any = None, to_tokenize: bool = False, **kwargs: object
    ) -> None:
        self.prompts = prompt_loader
        self.texts = text_loader
        self.tokenizer = tokenizer
        self.to_tokenize = to_tokenize
        self.is_lazy = isinstance(prompt_loader, LazyLoader) and isinstance(text_loader, LazyLoader)

    @property
    def prompt_lens(self) -> Sequence[int]:
        return _lengths(self.prompts)

    @property
    def text_lens(self) -> Sequence[int]:
        return _lengths(self.texts)

    def get_text_len(self, idx: int) -> int:
        return _length(self.prompts, idx) + _length(self.texts, idx)

    def __len__(self) -> int:
        return len(self.prompts)

    def __getitem__(self, index: int) -> SampleDict:
        prompt, text = _plain(self.prompts[index]), _plain(self.texts[index])
        if self.to_tokenize:
            prompt, text = (self.tokenizer.EncodeAsIds(part).tokenization for part in (prompt, text))
        return prompt_sample(prompt, text)


class KeyDataset:
    """Samples whose loss mask is stored as run lengths."""

    def __init__(self, text_loader: Any, mask_loader: Any, **kwargs: object) -> None:
        self.texts = text_loader
        self.masks = mask_loader
        self.is_lazy = isinstance(text_loader, LazyLoader) and isinstance(mask_loader, LazyLoader)

    @property
    def text_lens(self) -> Sequence[int]:
        return _lengths(self.texts)

    def get_text_len(self, idx: int) -> int:
        return _length(self.texts, idx)

    def __len__(self) -> int:
        return len(self.texts)

    def __getitem__(self, index: int) -> SampleDict:
        return masked_sample(_plain(self.texts[index]), _plain(self.masks[index]))


def _plain(item: Any) -> Any:
    return item.tolist() if isinstance(item, np.ndarray) else item


def _lengths(items: Any) -> Sequence[int]:
    return items.lens if isinstance(items, LazyLoader) else [len(item) for item in items]


def _length(items: Any, index: int) -> int:
    return items.lens[index] if isinstance(items, LazyLoader) else len(items[index])
