"""What a long run costs: the bytes of the steps that it keeps, and the time of a save among many."""

from __future__ import annotations

import functools
import itertools
import os
import runpy
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxckpt
from bench import workloads
from bench.contenders import contender
from bench.release import ROOT
from bench.timing import Figures, timed

_STEPS, _BATCH, _LENGTH = 20, 2, 32
_SAVES_IN_A_ROUND = 100  # enough to include the listings that a long run makes only now and then


def kept_bytes(folder: str) -> Iterator[Figures]:
    """Fine-tunes distilgpt2 with bfloat16 weights and float32 Adam, and keeps every step.

    Orbax's steps are independent of each other, so each is measured and removed, which spares the disk.
    """
    run, theirs, orbax, total = Path(folder, "run"), Path(folder, "orbax"), contender("orbax"), 0
    options = jaxckpt.Options(compression="zstd", progress=False)
    with jaxckpt.CheckpointManager(run, slim="params", options=options) as manager:
        for step, state in zip(range(1, _STEPS + 1), _fine_tune()):
            manager.save(step, state)
            orbax.save(theirs, state)()
            manager.wait()
            total += _size(theirs)
            shutil.rmtree(theirs)
    loaded, last = manager.resume(state)
    if (manager.steps(), last) != ([*range(1, _STEPS + 1)], _STEPS):
        raise AssertionError("a step is missing")
    if workloads.checksums(loaded) != workloads.checksums(state):
        raise AssertionError("the last step is not whole")
    jaxckpt.verify(run)
    yield {"orbax": total / 2**30, "native": _size(run) / 2**30}


def _fine_tune() -> Iterator[Any]:
    import optax
    from flax import nnx
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    example = runpy.run_path(str(ROOT / "examples/distilgpt2_generate.py"))
    graph, weights = nnx.split(example["load_model"]())
    tokenizer = Tokenizer.from_file(hf_hub_download(example["REPO"], "tokenizer.json")).compile()
    tokens = np.array(tokenizer.encode((ROOT / "LICENSE").read_text()).ids)
    leaves, structure = jax.tree.flatten(weights)
    adam = optax.adam(1e-4)

    def loss(params: Any, batch: jax.Array) -> jax.Array:
        model = nnx.merge(graph, structure.unflatten(params))
        logits = jax.vmap(lambda row: model(row[:-1], jnp.arange(_LENGTH - 1)))(batch)
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[:, 1:]).mean()

    def cast(tree: Any, dtype: Any) -> Any:
        return jax.tree.map(lambda leaf: leaf.astype(dtype), tree)

    @functools.partial(jax.jit, donate_argnums=0)
    def train(state: Any, batch: jax.Array) -> Any:
        params = cast(state["params"], jnp.float32)
        updates, moments = adam.update(jax.grad(loss)(params, batch), state["adam"])
        return {"params": cast(optax.apply_updates(params, updates), jnp.bfloat16), "adam": moments}

    state = {"params": cast(leaves, jnp.bfloat16), "adam": adam.init(leaves)}
    del leaves, weights
    for batch in tokens[: _STEPS * _BATCH * _LENGTH].reshape(_STEPS, _BATCH, _LENGTH):
        yield (state := train(state, batch))


def _size(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def saves_among(kept: int, folder: str) -> Iterator[Figures]:
    """The mean time of a manager's `save` and `wait` in a run with `kept` earlier steps, which are links."""
    run, tree = Path(folder, str(kept)), {"w": np.zeros(256, np.float32)}
    jaxckpt.save(run / "10", tree)
    for step in range(20, 10 * kept + 1, 10):
        shutil.copytree(run / "10", run / str(step), copy_function=os.link)
    steps = (step for step in itertools.count(10 * kept) if step % 10)  # so that the number kept stays
    with jaxckpt.CheckpointManager(run, keep_last=2, keep_every=10) as manager:
        while True:
            figures: Figures = {}
            with timed(figures, "save"):
                for step in itertools.islice(steps, _SAVES_IN_A_ROUND):
                    manager.save(step, tree)
                    manager.wait()
            if len(manager.steps()) != kept + 2:
                raise AssertionError("retention kept the wrong steps")
            yield {name: 1000 * seconds / _SAVES_IN_A_ROUND for name, seconds in figures.items()}
