"""Device, host and pinned memory, each measured in a new process."""

import json

import pytest

from tests.rig import finish, start_python

GIB = 2**30
START = """
import json, mmap, sys, jax, jax.numpy as jnp, numpy as np, jaxckpt
path, scale = sys.argv[1], int(sys.argv[2])
resident = lambda: int(open("/proc/self/statm").read().split()[1]) * mmap.PAGESIZE
device = lambda name: (jax.devices()[0].memory_stats() or {name: 0})[name]
leaves = lambda count: jax.block_until_ready(
    [jnp.full(2**26 // scale + 1000 * n, n, jnp.float32) for n in range(count)]
)
"""


@pytest.fixture
def measure(tmp_path, gpu, monkeypatch):
    """Runs code, and returns what it leaves in `result`."""
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

    def run(*lines):
        code = "\n".join([START, *lines, "print(json.dumps(result))"])
        return json.loads(finish(start_python(code, tmp_path, 1 if gpu.platform == "gpu" else 1024))[0])

    return run


def test_a_default_save_holds_no_device_memory_once_it_has_returned(measure):
    held = measure(
        "tree, result = leaves(16), []",
        "before = device('bytes_in_use')",
        "for _ in range(5):",
        "    handle = jaxckpt.save_async(path, tree, overwrite=True)",
        "    result.append(device('bytes_in_use') - before)",
        "    handle.wait()",
    )
    assert max(held) < GIB / 16


@pytest.mark.parametrize("allocator", ["bfc", "cuda_async"])
def test_a_step_whose_peak_comes_after_the_first_save_has_its_memory(measure, monkeypatch, allocator):
    """As at a first evaluation. It leaves half the state's size free, and `cuda_async` does not wait."""
    monkeypatch.setenv("XLA_PYTHON_CLIENT_ALLOCATOR", allocator)
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "true")  # so that the free memory is in one piece
    assert list(range(16)) == measure(
        "tree = leaves(16)",
        "rows = max((device('bytes_limit') - device('bytes_in_use') - 2**31) // 2**22, 1)",
        "evaluate = jax.jit(lambda x: jnp.full((rows, 2**20), x)).lower(jnp.float32(1)).compile()",
        "handle = jaxckpt.save_async(path, tree)",
        "evaluate(jnp.float32(1)).block_until_ready()",
        "result = [int(leaf[-1]) for leaf in jaxckpt.load(handle.wait().path, to='numpy')]",
    )


def test_a_load_takes_little_device_memory_beyond_its_result(measure):
    assert (
        measure(
            "jaxckpt.save(path, np.ones((2**15 // scale, 2**15), jnp.bfloat16))",
            "before = device('peak_bytes_in_use')",
            "jaxckpt.load(path, to=jax.devices()[0]).block_until_ready()",
            "result = device('peak_bytes_in_use') - before",
        )
        < 2.6 * GIB
    )


@pytest.mark.parametrize(("options", "most"), [("memory_limit=3 * 2**30", 3.3), ("memory_limit=2**35", 8.5)])
def test_the_host_memory_kept_between_saves_is_within_the_limit_and_twice_the_state(measure, options, most):
    host, device = measure(
        f"tree, options = leaves(16), jaxckpt.Options({options})",
        "jaxckpt.save(path + '/first', jnp.ones(9))",
        "before = resident(), device('bytes_in_use')",
        "for _ in range(5): jaxckpt.save_async(path + '/c', tree, overwrite=True, options=options).wait()",
        "result = resident() - before[0], device('bytes_in_use') - before[1]",
    )
    assert host < most * GIB and device < GIB / 16


@pytest.mark.parametrize("snapshot", ["auto", "device"])
def test_a_state_may_be_larger_than_the_pinned_pool(measure, monkeypatch, snapshot):
    monkeypatch.setenv("XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB", "2")
    assert list(range(12)) == measure(
        f"tree, options = leaves(12), jaxckpt.Options(snapshot={snapshot!r})",
        "for _ in range(3): jaxckpt.save_async(path, tree, overwrite=True, options=options).wait()",
        "result = [int(leaf[-1]) for leaf in jaxckpt.load(path)]",
    )
