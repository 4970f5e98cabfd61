"""Virtual environments that tests make, and the requirements that setup.cfg declares."""

import configparser
import os
import subprocess
import sys
from pathlib import Path

from helpers import ROOT


def requirements(extra=None):
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    return (setup["options.extras_require"][extra] if extra else setup["options"]["install_requires"]).split()


def call(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def make_environment(folder, packages, python=sys.executable):
    """Returns the interpreter of a new environment. uv fetches a Python that neither PATH nor pyenv has."""
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    path = os.pathsep.join([*map(str, pyenv.glob("versions/*/bin")), os.environ["PATH"]])
    uv = [sys.executable, "-m", "uv", "--quiet"]
    call(*uv, "venv", "--no-project", "--python", python, folder, env={**os.environ, "PATH": path})
    call(*uv, "pip", "install", "--python", folder, "--only-binary=:all:", *packages)
    return folder / "bin/python"
