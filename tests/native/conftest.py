"""Opens native queues on a temporary folder."""

import pytest

from jaxckpt.options import Options
from jaxckpt.storage.native import Direct, NativeQueue
from tests.native.folder import Folder
from tests.needs import need_native


@pytest.fixture(autouse=True)
def native_engine():
    need_native()


@pytest.fixture
def open_queue(tmp_path):
    queues = []

    def open_queue(root=tmp_path, direct=Direct.WHERE_FASTER, **options):
        queues.append(NativeQueue(Folder(root), str(root), Options(**options), direct=direct))
        return queues[-1]

    yield open_queue
    for queue in queues:
        queue.close()


@pytest.fixture(params=list(Direct), ids=lambda direct: f"direct_{direct.name.lower()}")
def queue(request, open_queue):
    return open_queue(direct=request.param, threads=3)
