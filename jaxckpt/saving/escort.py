"""Room for the manager's work around a background save."""

from __future__ import annotations

from collections.abc import Callable


class Escort:
    """Work that runs on the save's own thread, so that it too finishes at exit. This one does none."""

    def before(self, check: Callable[[], None]) -> None:
        """On process 0, before anything is written. `check` is `Team.check`."""

    def begun(self, attempt: str) -> None:
        """On process 0, once the attempt has its id. A failure here or in `before` fails the save."""

    def ended(self, committed: bool) -> None:
        """Before anyone who waits for the save is woken. It must not raise."""

    def after(self) -> None:
        """Once they have been."""


NO_ESCORT = Escort()
