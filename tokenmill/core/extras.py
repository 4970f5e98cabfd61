"""The optional dependencies, and the command that installs them."""

import shlex
import shutil
import sys
from importlib.util import find_spec

# As in setup.cfg. tokenmill is on no index, so a command that named it would find nothing, or a stranger's package.
EXTRAS = {"mindrecord": "mindspore>=2.10,<3", "report": "matplotlib>=3.8", "s3": "s3fs>=2025.3.2"}


def install_hint(extra: str) -> str:
    """Return a sentence with the command that installs an extra into the running environment, activated or not."""
    if find_spec("pip"):
        installer = [sys.executable, "-m", "pip", "install"]
    elif shutil.which("uv"):
        installer = ["uv", "pip", "install", "--python", sys.executable]
    else:
        installer = ["pip", "--python", sys.executable, "install"]
    return f"Install it with: {shlex.join([*installer, EXTRAS[extra]])}"
