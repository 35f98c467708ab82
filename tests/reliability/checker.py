"""The one checker: what a checkpoint must hold, and what must be true of it after any fault."""

import collections
import os
import random
import zlib

import numpy as np

import jaxckpt

SOAK = os.environ.get("JAXCKPT_SOAK") == "1"
SEED = int(os.environ.get("JAXCKPT_SEED", "0"))

counts = collections.Counter()  # printed at the end of the run

# With `options`: two packed leaves, one in a file of its own, and one in two chunks.
SHAPES = {"bias": (8,), "scale": (3, 5), "opt/mu": (32, 16), "w": (48, 512)}


ONE_THREAD = jaxckpt.Options(threads=1, memory_limit=2**30)  # starting threads would be most of a check


def options(engine, **more):
    return jaxckpt.Options(**{"engine": engine, "pack_below": 1024, "memory_limit": 2**20, **more})


def some(items, quick):
    """All of `items` in a soak, and otherwise a seeded sample."""
    items = list(items)
    if SOAK or len(items) <= quick:
        return items
    return [items[i] for i in sorted(random.Random(SEED + len(items)).sample(range(len(items)), quick))]


def leaf(step, path, shape):
    generator = np.random.default_rng([SEED, step, zlib.crc32(path.encode())])
    return generator.integers(0, 2**20, shape, np.uint32)


def state(step, shapes=SHAPES):
    return {"step": step, **{path: leaf(step, path, shape) for path, shape in shapes.items()}}


def assert_state(tree, shapes=SHAPES):
    """Check `tree` bit for bit against the state of the step that it claims, and return that step."""
    assert set(tree) == {"step", *shapes}
    for path, shape in shapes.items():
        assert_leaf(tree[path], leaf(tree["step"], path, shape), path)
    return tree["step"]


def assert_leaf(found, wanted, path):
    assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape), path
    assert np.asarray(found).tobytes() == wanted.tobytes(), f"{path} was loaded with the wrong bytes"


def visible(path, shapes=SHAPES):
    """The step of the checkpoint at `path`, which must be whole, or None if there is none."""
    try:
        tree = jaxckpt.load(path, to="numpy", options=ONE_THREAD)
    except jaxckpt.CheckpointNotFoundError:
        return None
    jaxckpt.verify(path, options=ONE_THREAD)
    return assert_state(tree, shapes)


def check(path, allowed, shapes=SHAPES):
    """`path` holds one of the `allowed` steps (None for no checkpoint), and one more save there works."""
    step = visible(path, shapes)
    assert step in allowed, f"{path} holds step {step}, and should hold one of {allowed}"
    jaxckpt.save(path, state(99, {"bias": (8,)}), overwrite=step is not None, options=ONE_THREAD)
    assert assert_state(jaxckpt.load(path, options=ONE_THREAD), {"bias": (8,)}) == 99
    return step


def contents(folder):
    """Everything below `folder`: each file's bytes, and None for each folder."""
    return {str(p.relative_to(folder)): p.read_bytes() if p.is_file() else None for p in folder.rglob("*")}


def rebuild(folder, image):
    """Make `folder` hold exactly the result of `contents`."""
    for top, folders, files in os.walk(folder, topdown=False):
        for name in files:
            os.unlink(f"{top}/{name}")
        for name in folders:
            os.rmdir(f"{top}/{name}")
    for name, data in sorted(image.items()):
        if data is None:
            os.mkdir(f"{folder}/{name}")
        else:
            with open(f"{folder}/{name}", "wb") as file:
                file.write(data)
