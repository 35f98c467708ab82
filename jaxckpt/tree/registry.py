"""Users' own types, and how each becomes a tree and back."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np

from jaxckpt.format.values import BASIC, class_name

T = TypeVar("T")


class Registration(NamedTuple):
    cls: type
    name: str
    encode: Callable[[Any], Any]
    decode: Callable[[Any], Any]


BY_CLASS: dict[type, Registration] = {}
BY_NAME: dict[str, Registration] = {}


def register(cls: type[T], *, name: str, encode: Callable[[T], Any], decode: Callable[[Any], T]) -> None:
    """Teach jaxckpt to save and load instances of exactly `cls`.

    `encode` turns an instance into any tree that can be saved, and `decode` turns that tree into an instance.
    The checkpoint records `name`, so the class is free to move.

        register(Fraction, name="fraction", encode=Fraction.as_integer_ratio, decode=lambda x: Fraction(*x))
    """
    if not isinstance(cls, type):
        raise TypeError(f"register takes a class, and was given an instance of {type(cls).__name__}.")
    if not isinstance(name, str) or not name:
        raise TypeError(f"The name for {cls.__name__} must be text that is not empty, not {name!r}.")
    if not callable(encode) or not callable(decode):
        raise TypeError(f"`encode` and `decode` for {cls.__name__} must be functions.")
    if cls in BASIC or cls in (dict, list, tuple, np.ndarray):
        raise ValueError(f"{cls.__name__} is built into jaxckpt. Register a class of your own.")
    # A class defined again under the same name, as in a notebook, takes the old one's place.
    if name in BY_NAME and class_name(BY_NAME[name].cls) != class_name(cls):
        raise ValueError(f"The name {name!r} already stands for {class_name(BY_NAME[name].cls)}.")
    BY_CLASS[cls] = BY_NAME[name] = Registration(cls, name, encode, decode)
