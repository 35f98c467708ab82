"""The errors that jaxckpt raises, grouped by what the caller should do about them."""

import functools
import logging
import opcode
import sys
from collections.abc import Callable, Sequence
from types import FunctionType, TracebackType
from typing import Any, TypeVar, cast

from jaxckpt.reporting.text import printable

F = TypeVar("F", bound=Callable[..., Any])
_RAISE, _DELIBERATE = opcode.opmap["RAISE_VARARGS"], "_raised_by_jaxckpt"


class CheckpointError(Exception):
    """The base of every error about a checkpoint. Its message is the problem, then the remedy.

    Control characters in it are escaped, since it quotes keys, paths and the contents of files.

    Attributes:
        problem: What is wrong: a sentence, and a line for each of `details`.
        remedy: What to do about it, or "" if `problem` already says that.
        leaf: The path of the leaf at fault, or None.
        file: The path or URL of the file at fault, or None.
    """

    def __init__(
        self,
        *args: object,
        details: Sequence[str] = (),
        remedy: str | Sequence[str] = "",  # one line, or several
        leaf: str | None = None,
        file: str | None = None,
    ) -> None:
        super().__init__(*args)
        self.problem = "\n".join(map(printable, [str(self), *details]))
        self.remedy = "\n".join(map(printable, [remedy] if isinstance(remedy, str) else remedy))
        self.leaf, self.file = leaf, file
        self.args = (f"{self.problem}\n{self.remedy}" if self.remedy else self.problem,)

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (), {**vars(self), "args": self.args}  # the message must not be escaped again


class CheckpointNotFoundError(CheckpointError, FileNotFoundError):
    """No checkpoint is committed at the path."""


class CheckpointExistsError(CheckpointError, FileExistsError):
    """A checkpoint is already at the path, and `overwrite` was not given."""


class MismatchError(CheckpointError, ValueError):
    """The checkpoint does not fit what was asked of it."""


class UnsupportedTypeError(CheckpointError, TypeError):
    """The tree holds something that cannot be saved or rebuilt."""


class CorruptCheckpointError(CheckpointError):
    """The stored files are damaged, incomplete, or not in a format that this release reads."""


class SlimError(CorruptCheckpointError):
    """The step was reduced to some of its leaves, so training cannot go on from it."""


class StorageError(CheckpointError, OSError):
    """The filesystem or server failed or refused. This says nothing about whether a checkpoint exists."""


class CoordinationError(CheckpointError):
    """Another process failed or stalled, or the processes disagree on what to save or where."""


def entry_point(public: F) -> F:
    """Marks a public function, or a class's public methods: our own errors leave without our frames.

    The message says what is wrong, and dozens of frames would bury that. Debug logging keeps them.
    """
    if isinstance(public, type):
        for name, method in list(vars(public).items()):
            if isinstance(method, FunctionType) and (name[0] != "_" or name in ("__init__", "__exit__")):
                setattr(public, name, entry_point(method))
        return public

    @functools.wraps(public)
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return public(*args, **kwargs)
        except (CheckpointError, TypeError, ValueError) as error:
            if _is_deliberate(error) and not logging.getLogger("jaxckpt").isEnabledFor(logging.DEBUG):
                _drop_our_frames(error)
            raise

    return cast(F, call)


def _is_deliberate(error: Exception) -> bool:
    """A wrong argument comes from one of our `raise` statements. A bug does not, and keeps its frames."""
    if isinstance(error, CheckpointError) or _DELIBERATE in vars(error):
        return True
    link = error.__traceback__
    while link and link.tb_next:
        link = link.tb_next
    if link and _package(link) == "jaxckpt" and link.tb_frame.f_code.co_code[link.tb_lasti] == _RAISE:
        vars(error)[_DELIBERATE] = True  # for an entry point further out, which will not see that frame
    return _DELIBERATE in vars(error)


def _drop_our_frames(error: BaseException | None) -> None:
    """From `error`, and from those behind it that we caught. The frames of a user's callback stay."""
    while error and (link := error.__traceback__) and _package(link) == "jaxckpt":
        kept, ours = list[TracebackType](), True
        while link:
            package = _package(link)  # what we call of Python and JAX counts as ours
            ours = package == "jaxckpt" or (ours and (package == "jax" or package in sys.stdlib_module_names))
            if not ours:
                kept.append(link)
            link = link.tb_next
        error.__traceback__ = None
        for link in reversed(kept):
            error.__traceback__ = TracebackType(
                error.__traceback__, link.tb_frame, link.tb_lasti, link.tb_lineno
            )
        error = error.__cause__ or error.__context__


def _package(link: TracebackType) -> str:
    return str(link.tb_frame.f_globals.get("__name__")).partition(".")[0]
