"""Builds the native engine where it can. Without it, jaxckpt does everything through tensorstore."""

import os
import sysconfig
from glob import glob

from setuptools import Extension, setup

native = Extension(
    "jaxckpt._native",
    sources=sorted(glob("native/*.c")),
    depends=sorted(glob("native/*.h")),
    define_macros=[("Py_LIMITED_API", "0x030B0000")],
    extra_compile_args=["-std=gnu11", "-O3", "-pthread", "-fvisibility=hidden"],
    extra_link_args=["-pthread"],
    py_limited_api=True,
    optional=True,
)

# The engine needs POSIX, and the stable ABI, which free-threaded Python lacks.
if os.name == "posix" and not sysconfig.get_config_var("Py_GIL_DISABLED"):
    setup(ext_modules=[native], options={"bdist_wheel": {"py_limited_api": "cp311"}})
else:
    setup()
