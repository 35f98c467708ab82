"""Checksums are of the bytes that were stored, though another thread changes the buffer meanwhile."""

import contextlib
import threading

import numpy as np
import pytest

import jaxckpt
from jaxckpt import Options
from jaxckpt.format.chunks import BLOCK, block_crcs
from jaxckpt.storage.base import Write
from jaxckpt.storage.native import Direct, NativeQueue
from tests.native.folder import Folder
from tests.needs import need_native


@contextlib.contextmanager
def changing(size):
    """A buffer that a thread keeps adding to, without the GIL."""
    buffer, stop = np.zeros(size, np.uint8), threading.Event()

    def change():
        while not stop.is_set():
            np.add(buffer, 1, out=buffer)

    thread = threading.Thread(target=change)
    thread.start()
    try:
        yield buffer
    finally:
        stop.set()
        thread.join()


@pytest.mark.parametrize("direct", [Direct.NEVER, Direct.WHERE_ALLOWED], ids=["buffered", "direct"])
def test_the_native_engine_on_both_of_its_paths(tmp_path, direct):
    need_native()
    queue = NativeQueue(Folder(tmp_path), str(tmp_path), Options(threads=1), direct=direct)
    with contextlib.closing(queue), changing(BLOCK) as buffer:
        [crcs] = queue.write([Write("file", [buffer] * 64)]).result()
    assert crcs == block_crcs((tmp_path / "file").read_bytes())


@pytest.mark.parametrize("compression", [None, "zstd"])
@pytest.mark.parametrize("backend", ["native", "tensorstore", "s3"])
def test_a_save_loads_and_keeps_the_other_leaves_right(tmp_path, request, backend, compression):
    if backend == "s3":
        path, options = request.getfixturevalue("s3").url, Options(compression=compression)
    else:
        if backend == "native":
            need_native()
        path, options = tmp_path, Options(engine=backend, compression=compression)
    with changing(8 * BLOCK) as buffer:
        jaxckpt.save(
            path, {"own file": buffer, "packed": buffer[:99_999], "w": np.arange(9)}, options=options
        )
    loaded = jaxckpt.load(path, options=options)
    assert loaded["own file"].shape == buffer.shape and loaded["w"].tolist() == list(range(9))
