"""The errors that jaxckpt raises, grouped by what the caller should do about them."""


class CheckpointError(Exception):
    """The base of every error about a checkpoint."""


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


class StorageError(CheckpointError, OSError):
    """The filesystem or server failed or refused. This says nothing about whether a checkpoint exists."""


class CoordinationError(CheckpointError):
    """Another process failed or stalled, or the processes disagree on what to save or where."""
