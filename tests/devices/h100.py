"""Prints what the CUDA compiler makes of each program, for the kinds of shard that it is given as JSON."""

import json
import re
import sys

import jax
import numpy as np
from jax.experimental import topologies

from jaxckpt.devices import transfers

# What an H100 SXM reports, as XLA's `GpuTargetConfigProto`.
TARGET = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 10 }
gpu_device_info {
  cuda_compute_capability { major: 9 }
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  registers_per_block_limit: 65536  registers_per_core_limit: 65536
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448  shared_memory_per_core: 233472
  device_memory_size: 84942979072  memory_bandwidth: 3352320000000  l2_cache_size: 52428800
}
"""
COLLECTIVE = re.compile(
    r" (all-reduce|all-gather|all-to-all|reduce-scatter|collective-[a-z]+|send)(?:-start)?\("
)


def facts(compiled):
    memory = compiled.memory_analysis()
    return {
        "temporary": memory.temp_size_in_bytes,
        "new": memory.output_size_in_bytes - memory.alias_size_in_bytes,
        "collectives": COLLECTIVE.findall(compiled.as_text()),
    }


def programs(devices, shape, dtype, part):
    def given(shape, dtype):
        return transfers.argument(shape, dtype, devices)

    bits, start = transfers.carrier(dtype), given((len(shape),), np.int64)
    calls = [
        (transfers.copy_all, (), [[given(shape, dtype)] * 3]),
        (transfers.take_part, (part,), [given(shape, dtype), [0] * len(shape)]),
        (transfers.zeros, (shape, bits), []),
        (transfers.put_part, (), [given(shape, bits), given(part, bits), start]),
    ]
    if bits != dtype:
        calls.append((transfers.reinterpret, (dtype,), [given(shape, bits)]))
    return {
        function.__name__: facts(transfers.program(function, devices, *static).lower(*arguments).compile())
        for function, static, arguments in calls
    }


def main():
    devices = tuple(
        topologies.get_topology_desc(platform="cuda", target_config=TARGET, topology="1x1x8").devices
    )
    assert devices[0].platform == "gpu"
    with jax.enable_x64(True):
        found = {
            kind: programs(devices, tuple(shape), jax.numpy.dtype(dtype), tuple(part))
            for kind, (shape, dtype, part) in json.loads(sys.argv[1]).items()
        }
    found["sum"] = facts(transfers.compile_sum((devices[:4], devices[4:]), 2**22).program)
    # To show that temporary memory would be seen.
    sort = jax.jit(lambda x: jax.numpy.argsort(x, axis=1)[:, 0])
    found["control"] = facts(sort.lower(transfers.argument((4096, 4096), np.float32, devices)).compile())
    print(json.dumps(found))


if __name__ == "__main__":
    main()
