"""The little of a store that a native queue needs, and bytes to put in it."""

import os
from typing import NamedTuple

import numpy as np

from jaxckpt.format.chunks import block_crcs
from jaxckpt.storage.base import Copy, Read


class Folder(NamedTuple):
    root: os.PathLike | str

    def where(self, key):
        return os.path.join(self.root, key)


def noise(size, seed=0):
    return np.frombuffer(np.random.default_rng(seed).bytes(size), np.uint8)


def zeros_at(size, past_page=0):
    """Zeros that start `past_page` bytes after a page boundary."""
    memory = np.zeros(size + past_page + 4096, np.uint8)
    return memory[-memory.ctypes.data % 4096 + past_page :][:size]


def read_of(key, expected, offset=0, past_page=0):
    """A checked read of `expected` into a new array."""
    copy = Copy(zeros_at(len(expected), past_page), 0, ())
    return Read(key, offset, len(expected), block_crcs(expected), [copy], f"leaf/at/{offset}")
