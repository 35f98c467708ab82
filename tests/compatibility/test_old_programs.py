"""The previous release's manual and examples run, apart from the breaks in the changelog."""

import re
import shlex
import subprocess
import sys
import types

import pytest

from jaxckpt.cli.main import main
from tests.rig import finish, start_python

BLOCK = re.compile(r"^```(python|console)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def run_page(page):
    """Run its Python examples and its commands in order. Returns how many there were."""
    text, count = page.read_text(encoding="utf-8"), 0
    module = sys.modules[f"page_{page.stem}"] = types.ModuleType(f"page_{page.stem}")
    for block in BLOCK.finditer(text):
        if block[1] == "python":
            padding = "\n" * text.count("\n", 0, block.start(2))  # so that a traceback gives the page's line
            exec(compile(padding + block[2], str(page), "exec"), vars(module))
            count += 1
        for command in re.findall(r"^\$ (.*)", block[2], re.MULTILINE) if block[1] == "console" else ():
            if command.startswith("jaxckpt "):
                assert main(shlex.split(command)[1:]) == command.startswith("jaxckpt diff"), command
            else:
                subprocess.run(command, shell=True, check=True)
            count += 1
    return count


PAGES = """
    import contextlib, sys
    from pathlib import Path
    from tests.compatibility.test_old_programs import run_page

    old, scratch, count = Path(sys.argv[1]), Path(sys.argv[2]), 0
    for page in [old / "README.md", *sorted(old.glob("docs/*.md"))]:
        (scratch / page.stem).mkdir()
        with contextlib.chdir(scratch / page.stem):
            count += run_page(page)
    print(count)
"""


def test_the_old_manuals_examples_and_commands_run(old_checkout, tmp_path, s3):
    """In a new process, since they register types under the names that today's manual uses."""
    output, _ = finish(start_python(PAGES, old_checkout, tmp_path, devices=8))
    assert output.split()[-1] == "41"


SCRIPT = "import runpy, sys; del sys.argv[0]; runpy.run_path(sys.argv[0], run_name='__main__')"


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("demo.py", "bit-identical"),
        ("many_hosts.py {scratch} --processes 2 1", "1 process saved step 40"),
        ("distilgpt2_generate.py", "Thursday, Friday"),
    ],
    ids=["demo", "many_hosts", "distilgpt2"],
)
def test_the_old_example_programs_run(old_checkout, tmp_path, command, words):
    script, *arguments = (word.format(scratch=tmp_path / "run") for word in command.split())
    output, _ = finish(start_python(SCRIPT, old_checkout / "examples" / script, *arguments, devices=8))
    assert words in output
