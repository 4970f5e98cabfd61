"""Builds the kernel, and installs the top-level folders inside `tokenmill`, where no name collides with a user's."""

import os
from glob import glob

from setuptools import Extension, find_packages, setup

LAYERS = ["corpora", "workers", "writers"]

# The symlinks in tokenmill/ serve mypy and editors only: a clone may not have them.
front_door = [name for name in find_packages("tokenmill") if name.partition(".")[0] not in LAYERS]
layers = [f"{layer}.{name}" for layer in LAYERS for name in find_packages(layer)]

is_strict = bool(os.environ.get("TOKENMILL_REQUIRE_KERNEL"))  # as for the tests, where even a warning is an error
kernel = Extension(
    "tokenmill.workers.kernel._native",
    sources=sorted(glob("workers/kernel/*.c")),
    depends=sorted(glob("workers/kernel/*.h")),
    define_macros=[("Py_LIMITED_API", "0x030A0000")],  # one build serves every Python from 3.10 on
    py_limited_api=True,
    extra_compile_args=["-std=c11", "-O3", "-fvisibility=hidden", *["-Wall", "-Wextra", "-Werror"] * is_strict],
    optional=not is_strict,  # with no compiler, the install goes on without it
)

setup(
    ext_modules=[kernel],
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
    packages=["tokenmill", *(f"tokenmill.{name}" for name in [*front_door, *LAYERS, *layers])],
    package_dir={"tokenmill": "tokenmill", **{f"tokenmill.{layer}": layer for layer in LAYERS}},
)
