"""Random sequences of calls, compared with a dict."""

import contextlib
import dataclasses
import itertools
import math

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

from jaxckpt import (
    CheckpointExistsError,
    CheckpointManager,
    CheckpointNotFoundError,
    CorruptCheckpointError,
    Options,
    StorageError,
)
from jaxckpt.format import layout
from jaxckpt.manager import directory
from jaxckpt.storage.locate import open_store
from tests.manager.runs import failing_commits, intercepted, tree, value

STEPS = st.integers(0, 7)
LOSSES = st.sampled_from([None, math.nan, 0.0, 1.0, 2.0, math.inf])
COUNTS = st.sampled_from([None, 1, 2])
POLICIES = st.fixed_dictionaries(
    {
        "keep_last": COUNTS,
        "keep_best": COUNTS,
        "keep_every": st.sampled_from([None, 3]),
        "slim": st.sampled_from([None, "x"]),
    }
)


@dataclasses.dataclass(eq=False)
class Saved:
    step: int
    value: int
    loss: float | None
    diverged: bool
    slim: bool = False
    aside: bool = False
    after: "Saved | None" = None  # the step that led to it, when it was set aside


def state(number, diverged=False):
    return tree(number) | {"mu": np.full(2, np.nan if diverged else 0.0)}


class Machine(RuleBasedStateMachine):
    def __init__(self, url):
        super().__init__()
        self.store = open_store(url, Options())
        self.model = {}
        self.strangers = set()
        self.values = itertools.count()
        self.manager = None

    @initialize(policy=POLICIES)
    def start(self, policy):
        self.policy, self.supplied = policy, False
        self.manager = CheckpointManager(self.store.url, best_by="loss", **policy)

    @rule(policy=POLICIES)
    def reopen(self, policy):
        self.manager.close()
        self.start(policy)

    def visible(self):
        return [step for step in sorted(self.model) if not self.model[step].aside]

    def ranked(self):
        losses = {step: self.model[step].loss for step in self.visible()}
        return sorted(
            (step for step, loss in losses.items() if loss == loss and loss is not None), key=losses.get
        )

    def attempt(self, step, loss, overwrite=False, fail=False, diverged=False):
        number, visible = next(self.values), self.visible()
        refused = not overwrite if step in visible else step < max(visible, default=0)
        error = CheckpointExistsError if refused else fail and StorageError

        def check_successor(store, key):
            if key == layout.MANIFEST and not directory.look(self.store, step).step:
                early.append(store.url)

        early = []
        with (
            pytest.raises(error) if error else contextlib.nullcontext(),
            failing_commits(type(self.store)) if fail else contextlib.nullcontext(),
            intercepted("withdraw", check_successor, type(self.store)),
        ):
            metrics = None if loss is None else {"loss": loss}
            self.manager.save(step, state(number, diverged), metrics=metrics, overwrite=overwrite)
            self.manager.wait()
        assert not early
        self.supplied |= loss is not None and not refused
        if not error:
            self.model[step] = Saved(step, number, loss, diverged)
            self.retain(step)

    def retain(self, saved):
        last, best, every = (self.policy[name] for name in ("keep_last", "keep_best", "keep_every"))
        steps, model = self.visible(), self.model
        good = min((s for s in reversed(steps) if not model[s].slim), key=lambda s: model[s].diverged)
        whole = {saved, good, *steps[-(last or 1) :]}
        scored = max((step for step in steps if model[step].loss is not None), default=-1)
        for step in set(steps) - whole:
            ranks = step in self.ranked()[: best or 0] or (best and step > scored and not self.supplied)
            if (last or best or every) and not (ranks or (every and step % every == 0)):
                del model[step]
            elif self.policy["slim"]:
                model[step].slim = True

    @rule(ahead=st.integers(1, 2), loss=LOSSES, diverged=st.booleans())
    def train(self, ahead, loss, diverged):
        self.attempt(max(self.visible(), default=-1) + ahead, loss, diverged=diverged)

    @rule(step=STEPS, loss=LOSSES, overwrite=st.booleans())
    def save(self, step, loss, overwrite):
        self.attempt(step, loss, overwrite)

    @rule(step=STEPS, loss=LOSSES, overwrite=st.booleans())
    def fail(self, step, loss, overwrite):
        self.attempt(step, loss, overwrite, fail=True)

    def if_present(self, step):
        return contextlib.nullcontext() if step in self.model else pytest.raises(CheckpointNotFoundError)

    def some_step(self, index):
        """Usually one that exists."""
        return [*sorted(self.model), 99][index % (len(self.model) + 1)]

    @rule(index=STEPS, elsewhere=st.booleans())
    def rewind(self, index, elsewhere):
        step = self.some_step(index)
        slim = step in self.model and self.model[step].slim
        with pytest.raises(CorruptCheckpointError, match="slim") if slim else self.if_present(step):
            (CheckpointManager(self.store.url) if elsewhere else self.manager).rewind(step)
            visible, fork = self.visible(), self.model[step]
            while fork.aside:
                fork.aside, fork = False, fork.after
            for later in [self.model[other] for other in visible if other > fork.step]:
                later.aside, later.after, fork = True, fork, later
            if elsewhere:  # while no job is running
                self.reopen(self.policy)

    @rule(step=STEPS)
    def delete(self, step):
        with self.if_present(step):
            self.manager.delete(step)
            del self.model[step]

    @rule(step=STEPS, loss=LOSSES.filter(lambda loss: loss is not None))
    def evaluate(self, step, loss):
        with self.if_present(step):
            CheckpointManager(self.store.url).set_metrics(step, {"loss": loss})
            self.model[step].loss = loss

    @rule(step=STEPS, name=st.sampled_from(["{}/notes.txt", "{}/metrics.json", "eval_{}/log"]))
    def leave_a_file(self, step, name):
        self.store.publish(name.format(step), b"mine", staging="staged", replace=True)
        self.strangers.add(name.format(step))

    @rule()
    def resume(self):
        latest = self.model[self.visible()[-1]] if self.visible() else Saved(None, -1, None, False)
        with pytest.raises(CorruptCheckpointError, match="slim") if latest.slim else contextlib.nullcontext():
            resumed, step = self.manager.resume(state(-1))
            assert (step, value(resumed)) == (latest.step, latest.value)

    @invariant()
    def agrees_with_the_model(self):
        assert self.manager.steps() == self.visible()
        assert self.manager.best_step() == next(iter(self.ranked()), None)

    def teardown(self):
        if self.manager is None:
            return
        for step, saved in self.model.items():
            loaded = self.manager.load(step, to="numpy")
            assert value(loaded) == saved.value and ("mu" not in loaded) == saved.slim
            assert repr(self.manager.metrics(step).get("loss")) == repr(saved.loss)
            self.manager.delete(step)
        files = {name for name in self.store.list() if not name.endswith("/")}
        assert files - {"run.jaxckpt"} == self.strangers


@pytest.mark.parametrize(("storage", "examples"), [("disk", 25), ("s3", 2)])
def test_any_sequence_of_calls_agrees_with_a_dict(storage, examples, in_memory, request):
    url = in_memory if storage == "disk" else request.getfixturevalue(storage).url
    numbers = itertools.count()
    run_state_machine_as_test(
        lambda: Machine(f"{url}/{next(numbers)}"),
        settings=settings(max_examples=examples, stateful_step_count=30, phases=["generate"]),
    )
