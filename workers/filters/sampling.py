"""Down-sampling that keeps the same documents however the files are cut, ordered or stored."""

from xxhash import xxh3_64_intdigest


def is_drawn(content: bytes, rate: float, seed: float) -> bool:
    # Salted, or the draw would follow the sample's stored hash, and with it any split that goes by that hash.
    salt = xxh3_64_intdigest(b"sample %d" % seed)
    return xxh3_64_intdigest(content, salt) < rate * 2**64
