"""What to do when a test needs something that this machine lacks."""

import importlib.util
import os

import pytest


def missing(what, remedy):
    """Skip the test, saying how to get `what`. Under CI, fail it."""
    message = f"needs {what}: {remedy}"
    if os.environ.get("CI"):
        pytest.fail(message)
    pytest.skip(message)


def need_native():
    if importlib.util.find_spec("jaxckpt._native") is None:
        missing("the native engine", "install a C compiler and run `make clean test`")
