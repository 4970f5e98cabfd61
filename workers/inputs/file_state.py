"""A file's size and version, by which a run knows that it is still reading the file that it found."""

import errno
import os
from typing import NamedTuple

from tokenmill.core.errors import TokenmillError
from tokenmill.core.phrases import printable
from tokenmill.core.urls import without_secrets

# The last is of a seek to where a damaged index points.
_FAULTS_OF_THE_FILE = (errno.ENOENT, errno.EACCES, errno.EPERM, errno.EISDIR, errno.ELOOP, errno.EINVAL)


class FileState(NamedTuple):
    """`version` is a time of modification or an ETag. Either field is None where it cannot be known."""

    size: int | None
    version: int | str | None = None

    def require(self, found: "FileState", path: str) -> None:
        """Require that the file is as it was, as far as both states can tell."""
        if found != self and any(None not in pair and pair[0] != pair[1] for pair in zip(self, found, strict=True)):
            raise changed(path)

    def require_of(self, descriptor: int, path: str) -> None:
        status = os.fstat(descriptor)
        if self != (status.st_size, status.st_mtime_ns):
            self.require(FileState(status.st_size, status.st_mtime_ns), path)


def changed(path: str) -> TokenmillError:
    return TokenmillError(
        f"{printable(without_secrets(path))} changed while it was read. Run again when it is complete. "
        "If some of its rows are stored already, that may need --overwrite."
    )


def unreadable(path: str, error: OSError) -> TokenmillError:
    return TokenmillError(
        f"Cannot read {printable(path)}: {error.strerror}. Check its disk and your access, and run again."
    )


def passing_cause(error: BaseException | None) -> OSError | None:
    """Return the failure of a disk or a mount that lies behind an error, which is then no damage of the file."""
    while error:
        if isinstance(error, OSError) and error.errno and error.errno not in _FAULTS_OF_THE_FILE:
            return error
        error = error.__context__  # zipfile, for one, reports a failed read as a bad archive
    return None


def require_damage(error: Exception, path: str) -> None:
    """Require that the file itself is at fault, and not its disk."""
    if cause := passing_cause(error):
        raise unreadable(path, cause) from None
