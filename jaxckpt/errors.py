"""The errors that jaxckpt raises, grouped by what the caller should do about them."""

from collections.abc import Sequence

from jaxckpt.reporting.text import printable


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
