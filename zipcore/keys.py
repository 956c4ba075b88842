"""Randomness as a function of what it is for, so that nothing depends on who draws it or when."""

import hashlib

import numpy as np


def keyed_seed(*key: int | str) -> int:
    digest = hashlib.blake2b("/".join(map(str, key)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def keyed_rng(*key: int | str) -> np.random.Generator:
    return np.random.default_rng(keyed_seed(*key))
