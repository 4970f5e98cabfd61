"""Virtual environments that tests make, and the requirements that setup.cfg declares."""

import configparser
import os
import shutil
import subprocess
import sys
from pathlib import Path

from helpers import ROOT


def requirements(extra=None):
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    listed = setup["options.extras_require"][extra] if extra else setup["options"]["install_requires"]
    return listed.strip().splitlines()


def call(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def find_python(version, folder):
    """Returns an interpreter from PATH, pyenv or conda-forge. Failing those, returns the version for uv to fetch."""
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    path = os.pathsep.join([*map(str, pyenv.glob("versions/*/bin")), os.environ["PATH"]])
    if found := shutil.which(f"python{version}", path=path):
        return found
    if not shutil.which("micromamba"):
        return version
    call("micromamba", "create", "-qy", "-p", folder, "-c", "conda-forge", f"python={version}", "python-gil")
    return folder / "bin/python"


def make_environment(folder, packages, python=sys.executable):
    """Returns the interpreter of a new environment."""
    uv = [sys.executable, "-m", "uv", "--quiet"]
    call(*uv, "venv", "--no-project", "--python", python, folder)
    call(*uv, "pip", "install", "--python", folder, "--only-binary=:all:", *packages)
    return folder / "bin/python"
