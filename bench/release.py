"""Earlier releases, taken from the repository's history, for comparisons with today's code."""

from __future__ import annotations

import shutil
import subprocess
import sysconfig
from pathlib import Path

ROOT = Path(__file__).parent.parent
PREVIOUS = "1.1.0"
_COMMITS = {"1.1.0": "b2caf1e"}


def in_history(version: str = PREVIOUS) -> bool:
    """False in a shallow clone, or in a copy of the files alone."""
    ask = ["git", "-C", ROOT, "cat-file", "-e", f"{_COMMITS[version]}^{{commit}}"]
    return bool(shutil.which("git")) and not subprocess.run(ask, capture_output=True).returncode


def build_release(folder: Path, *more: str, version: str = PREVIOUS) -> Path:
    """Export and build it, with `more` of its files. The result is a folder to import it from."""
    source = folder / version
    source.mkdir(exist_ok=True)
    export = ["git", "-C", ROOT, "archive", _COMMITS[version], "jaxckpt", "native", *more]
    subprocess.run(["tar", "-xC", source], input=subprocess.check_output(export), check=True)
    flags = ["-O2", "-shared", "-fPIC", "-pthread", "-I", sysconfig.get_path("include")]
    subprocess.run(
        ["cc", *flags, *source.glob("native/*.c"), "-o", source / "jaxckpt/_native.so"], check=True
    )
    return source
