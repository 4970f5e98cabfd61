"""Where a run's progress and notes go while it is running."""

from collections.abc import Iterator
from contextlib import contextmanager

from tokenmill.core.console import Progress, say
from tokenmill.core.counts import RowCounts


class Watcher:
    """Shows a run on the console. Shards that run side by side have a subclass, which reports to their parent."""

    def __init__(self, quiet: bool) -> None:
        self.quiet = quiet
        self._notes: set[str] = set()

    @contextmanager
    def showing(self, total_bytes: int | None, done_bytes: int) -> Iterator[None]:
        with Progress(total_bytes, done_bytes, self.quiet) as self._progress:
            yield

    def advance(self, input_bytes: int, tokens: int) -> None:
        self._progress.advance(input_bytes, tokens)

    def note(self, text: str) -> None:
        """Show a note, unless it has been shown already."""
        if text not in self._notes:
            self._notes.add(text)
            self.show_note(text)

    def show_note(self, text: str) -> None:
        say(text)

    def bytes_to_come(self, own_bytes: int | None) -> int | None:
        """Return how much input the disk must still find room for, given how much this run has to read."""
        return own_bytes

    def end(self, rows: RowCounts) -> None:
        """Take the counts of a run that has read all its input. An error leaves its store unfinished."""
