"""Times saves and loads on an S3 server, beside raw parallel tensorstore requests for the same bytes."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np
import tensorstore

import jaxckpt
from bench import workloads
from bench.timing import Figures, settle, timed

_WORKLOAD = "llm:0.5"
_OBJECT = 8 * 2**20


def bucket_rates(name: str, bucket: str, served: str) -> Iterator[Figures]:
    """`served` is the folder in which the server keeps the bucket. The environment names the server."""
    like = workloads.abstract(_WORKLOAD)
    nbytes = workloads.nbytes(like)
    for turn, tree in enumerate(workloads.fresh(_WORKLOAD)):
        figures: Figures = {}
        folder = f"{name}{turn}"
        if name == "raw":
            _raw(figures, bucket, folder, nbytes)
        else:
            settle(3 * nbytes)
            with timed(figures, "save"):
                jaxckpt.save(f"s3://{bucket}/{folder}", tree)
            settle(3 * nbytes)
            with timed(figures, "load"):
                loaded = jax.block_until_ready(jaxckpt.load(f"s3://{bucket}/{folder}", like))
            if workloads.checksums(loaded) != workloads.checksums(tree):
                raise AssertionError("the load is wrong")
            del loaded
        shutil.rmtree(Path(served, folder))
        yield figures


def _raw(figures: Figures, bucket: str, folder: str, nbytes: int) -> None:
    spec = {
        "driver": "s3",
        "bucket": bucket,
        "path": f"{folder}/",
        "endpoint": os.environ["AWS_ENDPOINT_URL"],
        "aws_region": os.environ["AWS_REGION"],
        "aws_credentials": {"type": "environment"},
    }
    store = tensorstore.KvStore.open(spec).result()
    rng = np.random.default_rng()
    values = [rng.bytes(min(_OBJECT, nbytes - at)) for at in range(0, nbytes, _OBJECT)]
    keys = [str(number) for number in range(len(values))]
    settle(3 * nbytes)
    with timed(figures, "save"):
        for write in [store.write(key, value) for key, value in zip(keys, values)]:
            write.result()
    settle(3 * nbytes)
    with timed(figures, "load"):
        loaded = [read.result().value for read in [store.read(key) for key in keys]]
    if loaded != values:
        raise AssertionError("the load is wrong")
