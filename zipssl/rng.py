"""Keyed random streams: a draw depends only on its key, and not on the rank, the worker or the order of drawing."""

import hashlib

import numpy as np


def keyed_seed(*key: int | str) -> int:
    digest = hashlib.blake2b("/".join(map(str, key)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def keyed_rng(*key: int | str) -> np.random.Generator:
    return np.random.default_rng(keyed_seed(*key))
