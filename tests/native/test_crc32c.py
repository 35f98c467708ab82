"""Every CRC variant that this CPU runs agrees with google-crc32c."""

import importlib
import platform
from pathlib import Path

import google_crc32c
import pytest

from tests.native.folder import noise


@pytest.fixture
def by_variant():
    return importlib.import_module("jaxckpt._native").crc32c_by_variant


def test_the_standard_check_value(by_variant):
    assert set(by_variant(b"123456789").values()) == {0xE3069283}


def test_every_length_around_each_stride_at_any_alignment_and_start(by_variant):
    data = noise(2**20 + 200)
    sizes = [*range(1100), *range(12280, 12310), *range(24570, 24590), *range(32760, 32780)]
    sizes += [2**20 - 1, 2**20, 2**20 + 77]
    for size in sizes:
        piece, start = data[size % 67 :][:size], size * 2654435761 % 2**32
        expected = google_crc32c.extend(start, piece.tobytes())
        crcs = by_variant(piece, start)
        assert crcs == dict.fromkeys(crcs, expected), size


def test_hardware_is_used_where_the_cpu_has_it(by_variant):
    names = list(by_variant(b""))
    assert names[-1] == "portable"
    if platform.system() == "Linux":
        flags = set(Path("/proc/cpuinfo").read_text().split())
        assert ("sse4.2" in names) == ("sse4_2" in flags)
        assert ("armv8" in names) == ("crc32" in flags and platform.machine() == "aarch64")
