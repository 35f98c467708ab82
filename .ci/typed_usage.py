"""What a user's type checker sees. `.ci/install` checks this against the installed wheel."""

from typing import Any, assert_type

import jaxckpt


class State:
    pass


def usage(state: State, manager: jaxckpt.CheckpointManager) -> None:
    assert_type(jaxckpt.load("path", state, cast=True), State)
    assert_type(jaxckpt.load("path", like=state), State)
    assert_type(jaxckpt.load("path", to="numpy"), Any)
    assert_type(manager.load("best", state), State)
    assert_type(manager.resume(state), tuple[State, int | None])
    assert_type(jaxckpt.save_async("path", state).wait(), jaxckpt.SaveStats)
