"""What compression saves of real weights, the CPU time that it takes, and what it gains on a slow link."""

from __future__ import annotations

import itertools
import json
import shutil
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from bench.timing import Figures, timed

MODELS = {
    "SmolLM2": ("HuggingFaceTB/SmolLM2-135M-Instruct", "bfloat16"),
    "GPT-2": ("openai-community/gpt2", "float32"),
}
_CHUNK = 2**25
Codec = tuple[Callable[[Any], Any], Callable[[Any, int], Any]]


def weights_files() -> dict[str, str]:
    from huggingface_hub import hf_hub_download

    return {model: hf_hub_download(repo, "model.safetensors") for model, (repo, _) in MODELS.items()}


def codecs(name: str, files: dict[str, str]) -> Iterator[Figures]:
    """One thread codes each model, chunk by chunk. This runs without JAX for ZipNN."""
    models = {model: list(_chunks(file)) for model, file in files.items()}
    while True:
        figures: Figures = {}
        for model, chunks in models.items():
            compress, decompress = {"native": _planes, "zstd": _zstd, "zipnn": _zipnn}[name](MODELS[model][1])
            stored = compressing = decompressing = 0.0
            for chunk in chunks:
                given = chunk.copy()  # ZipNN changes its input
                began = time.process_time()
                frame = compress(given)
                between = time.process_time()
                decoded = decompress(frame, len(chunk))
                decompressing += time.process_time() - between
                compressing += between - began
                stored += len(frame)
                if not np.array_equal(np.frombuffer(decoded, np.uint8), chunk):
                    raise AssertionError(f"{name} decodes {model} wrongly")
            nbytes = sum(map(len, chunks))
            figures[f"{model} stored"] = 100 * stored / nbytes
            figures[f"{model} compress"] = compressing / nbytes * 2**30
            figures[f"{model} decompress"] = decompressing / nbytes * 2**30
        yield figures


def _chunks(file: str) -> Iterator[Any]:
    data = np.fromfile(file, np.uint8)
    start = 8 + int.from_bytes(data[:8].tobytes(), "little")
    for key, entry in json.loads(data[8:start].tobytes()).items():
        if "data_offsets" in entry and not key.endswith(".attn.bias"):  # that is a mask
            tensor = data[start:][slice(*entry["data_offsets"])]
            yield from (tensor[at : at + _CHUNK] for at in range(0, len(tensor), _CHUNK))


def _planes(dtype: str) -> Codec:
    from jaxckpt.format.compression import Frame, compress
    from jaxckpt.format.dtypes import dtype_named

    out = np.ones(_CHUNK, np.uint8)

    def decompress(frame: Any, nbytes: int) -> Any:
        header, raw = Frame.read(frame, nbytes, len(frame)), out[:nbytes]
        for at, start, stop in zip(range(0, nbytes, header.block_size), header.starts, header.starts[1:]):
            header.decode(frame[start:stop], raw[at : at + header.block_size])
        return raw

    return lambda raw: compress(raw, dtype_named(dtype))[0], decompress


def _zstd(dtype: str) -> Codec:
    """Whole chunks at level 1, as release 1.1 and Orbax store them."""
    import zstandard

    out, decoder = np.ones(_CHUNK, np.uint8), zstandard.ZstdDecompressor()
    return (
        zstandard.ZstdCompressor(level=1).compress,
        lambda frame, nbytes: out[: decoder.stream_reader(frame).readinto(out[:nbytes])],
    )


def _zipnn(dtype: str) -> Codec:
    from zipnn import ZipNN

    coder = ZipNN(bytearray_dtype=dtype, threads=1)
    return lambda raw: coder.compress(raw.data), lambda frame, nbytes: coder.decompress(frame)


def over_a_link(workload: str, bucket: str, settings: dict[str, Any], files: str) -> Iterator[Figures]:
    """The same state with and without compression. `files` is the folder where the server keeps `bucket`."""
    import jax

    import jaxckpt
    from bench import workloads

    like, plain = workloads.abstract(workload), jaxckpt.Options(progress=False, **settings)
    jaxckpt.load(jaxckpt.save(f"{bucket}/imports", np.zeros(1), options=plain).path, options=plain)
    for turn, tree in zip(itertools.count(), workloads.fresh(workload)):
        figures: Figures = {}
        for compression in ("zstd", None) if turn % 2 else (None, "zstd"):
            options, name = (
                jaxckpt.Options(progress=False, compression=compression, **settings),
                compression or "plain",
            )
            with timed(figures, f"{name} save"):
                jaxckpt.save(f"{bucket}/{name}", tree, options=options)
            with timed(figures, f"{name} load"):
                loaded = jax.block_until_ready(jaxckpt.load(f"{bucket}/{name}", like, options=plain))
            if workloads.checksums(loaded) != workloads.checksums(tree):
                raise AssertionError("the load is wrong")
            del loaded
            shutil.rmtree(Path(files, name))
        yield figures
