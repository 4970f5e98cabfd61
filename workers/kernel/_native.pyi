from collections.abc import Callable

import numpy as np

_Array = bytes | np.ndarray
_Column = tuple[_Array, _Array]  # UTF-8, and each text's length as an int64
_Callback = Callable[[bytes], bytes]

def new_encoder(tables: dict[str, np.ndarray], /, **settings: float) -> object: ...
def encode(
    encoder: object, texts: _Column, parse_special: bool, normalize: _Callback, spell: _Callback, avx2: bool, /
) -> tuple[bytearray, bytearray]: ...
def count_special(encoder: object, texts: _Column, /) -> bytearray: ...
def new_embedder(
    entries: _Column,
    word_count: int,
    rows: _Array,
    dimension: int,
    kept_buckets: _Array,
    buckets: int,
    min_characters: int,
    max_characters: int,
    max_words: int,
    /,
) -> object: ...
def embed(embedder: object, texts: _Column, max_characters: int, /) -> bytearray: ...
def scan_json(
    lines: bytes, paths: tuple[tuple[bytes, ...], ...], avx2: bool, /
) -> tuple[bytearray, bytearray, list[bytes], list[bytes]]: ...
def hash_each(function: Callable[[bytes, int], int], texts: _Column, seed: int, /) -> bytearray: ...
