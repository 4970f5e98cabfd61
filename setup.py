"""Installs the three top-level folders inside `tokenmill`, where their names cannot collide with a user's."""

from setuptools import find_packages, setup

LAYERS = ["corpora", "workers", "writers"]

# The symlinks in tokenmill/ serve mypy and editors only: a clone may not have them.
front_door = [name for name in find_packages("tokenmill") if name.partition(".")[0] not in LAYERS]
layers = [f"{layer}.{name}" for layer in LAYERS for name in find_packages(layer)]

setup(
    packages=["tokenmill", *(f"tokenmill.{name}" for name in [*front_door, *LAYERS, *layers])],
    package_dir={"tokenmill": "tokenmill", **{f"tokenmill.{layer}": layer for layer in LAYERS}},
)
