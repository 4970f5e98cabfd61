"""`--source-name`: the source that a name, or the place of a row, gives it."""

import os

from tokenmill.workers.inputs.file_reading import stem_of


def source_named(pattern: str, path: str, member: str | None) -> str:
    """Fill in `{file}` and `{folder}`. An archive stands for a folder, and a name is taken without its extensions."""
    if "{" not in pattern:
        return pattern
    folder, file = os.path.split(os.path.normpath(f"{stem_of(path)}/{member}" if member else path))
    return pattern.format(folder=os.path.basename(folder), file=stem_of(file))
