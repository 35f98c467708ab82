"""The engine's core passes stress.c, with its failing and interrupted system calls, under the sanitizers."""

import platform
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.needs import missing

HERE = Path(__file__).parent
NATIVE = HERE.parents[1] / "native"
CORE = [path for path in NATIVE.glob("*.c") if path.stem not in ("jobs", "module")]
FLAGS = ["-std=gnu11", "-O1", "-g", "-pthread", "-Wall", "-Wextra", "-U_FORTIFY_SOURCE"]
WRAPPED = "-Wl,--wrap=pwritev,--wrap=pread,--wrap=fsync,--wrap=close,--wrap=syscall"


@pytest.mark.skipif(platform.system() != "Linux", reason="the driver needs the GNU linker's --wrap")
@pytest.mark.parametrize("sanitizers", ["address,undefined", "thread"])
def test_the_sanitizers_find_nothing(tmp_path, sanitizers):
    if not shutil.which("gcc"):
        missing("gcc", "install it")
    program = tmp_path / "stress"
    sanitize = [f"-fsanitize={sanitizers}", "-fno-sanitize-recover=all"]
    build = ["gcc", *FLAGS, *sanitize, WRAPPED, "-I", NATIVE, *CORE, HERE / "stress.c", "-o", program]
    subprocess.run(build, check=True)

    # Older sanitizers crash at random where the kernel randomizes addresses widely.
    fixed = ["setarch", platform.machine(), "-R"]
    can_fix = (
        shutil.which("setarch") and subprocess.run([*fixed, "true"], capture_output=True).returncode == 0
    )
    command = [*(fixed if can_fix else []), program, tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert (done.returncode, done.stdout) == (0, "passed\n"), done.stderr
