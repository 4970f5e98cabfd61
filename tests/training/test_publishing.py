"""An export's move into place, under real signals at each of its renames."""

import errno
import itertools
import os
import shutil
import signal

import pytest
from helpers import disturbed, documents, litter_in, random_texts, write_jsonl

import tokenmill

SPLIT = {"train": 3, "val": 1}
# The flags of the earlier export, and of the one that replaces it.
CHANGES = [
    ({"format": "megatron", "shards": 2, "split": SPLIT}, {"shards": 1}),
    ({"format": "megatron"}, {}),
    ({"format": "flat", "shards": 2}, {"shards": 4}),
    ({"format": "flat", "shards": 5}, {"shards": 1}),
    ({"format": "scatter", "shards": 3, "split": SPLIT}, {"shards": 2}),
    ({"format": "nanotron", "shards": 3, "split": SPLIT}, {"shards": 2}),
]


@pytest.fixture(scope="module")
def stores(tmp_path_factory, gpt2):
    folder = tmp_path_factory.mktemp("stores")
    rows = [write_jsonl(folder / f"{seed}.jsonl", documents(random_texts(60, seed))) for seed in (1, 2)]
    return [tokenmill.build(path, path.with_suffix(".lazy"), gpt2, quiet=True) for path in rows]


def export(store, folder, **flags):
    tokenmill.export(store, folder / "out", eos=False, quiet=True, **flags)
    return visible(folder)


def visible(folder):
    files = {str(path.relative_to(folder)): path for path in folder.rglob("*") if path.is_file()}
    return {name: path.read_bytes() for name, path in files.items() if not name.startswith(".")}


class Replacement:
    """One export in place of another, again and again."""

    def __init__(self, stores, tmp_path, flags, change):
        self.folder, self._earlier = tmp_path / "place", tmp_path / "old"
        self._store, self._flags = stores[1], flags | change
        self.old = export(stores[0], self._earlier, **flags)
        self.new = export(self._store, tmp_path / "new", **self._flags)

    def run(self):
        return export(self._store, self.folder, **self._flags)

    def outcomes(self, disturb):
        """Yield the exit code and the files after a disturbance at each rename."""
        for rename in itertools.count():
            shutil.rmtree(self.folder, ignore_errors=True)
            shutil.copytree(self._earlier, self.folder)
            status = disturbed(self.run, rename, disturb)
            if not status:
                assert rename and visible(self.folder) == self.new
                return
            yield status, visible(self.folder)


@pytest.fixture(params=[CHANGES[0], *(pytest.param(each, marks=pytest.mark.heavy) for each in CHANGES[1:])])
def replacement(request, stores, tmp_path):
    return Replacement(stores, tmp_path, *request.param)


@pytest.mark.heavy
@pytest.mark.parametrize(("number", "expected"), [(signal.SIGINT, 2), (signal.SIGTERM, -signal.SIGTERM)])
def test_a_signal_leaves_one_export_whole(replacement, number, expected):
    for status, files in replacement.outcomes(lambda: os.kill(os.getpid(), number)):
        assert status == expected and files in (replacement.old, replacement.new)


@pytest.mark.heavy
def test_a_failed_rename_puts_the_old_export_back(replacement):
    def fail():
        raise OSError(errno.EIO, "Input/output error")

    for outcome in replacement.outcomes(fail):
        assert outcome == (3, replacement.old)


@pytest.mark.heavy
def test_a_kill_never_mixes_two_exports_and_the_same_command_mends_it(replacement):
    for status, files in replacement.outcomes(lambda: os.kill(os.getpid(), signal.SIGKILL)):
        assert status == -signal.SIGKILL
        assert files.items() <= replacement.old.items() or files.items() <= replacement.new.items()
        assert all(name.replace(".idx", ".bin") in files for name in files)
        assert replacement.run() == replacement.new
        assert not litter_in(replacement.folder)


def test_a_kill_never_takes_an_export_of_one_file_away(stores, tmp_path):
    replacement = Replacement(stores, tmp_path, {"format": "flat"}, {})
    outcomes = replacement.outcomes(lambda: os.kill(os.getpid(), signal.SIGKILL))
    old, new = ({"out": files["out"]} for files in (replacement.old, replacement.new))  # with no receipt
    assert list(outcomes) == [(-signal.SIGKILL, files) for files in (*[replacement.old] * 3, old, old, new, new)]


def test_the_corpus_of_a_store_is_not_replaced(build, tmp_path):
    store = build([{"text": "a"}])
    corpus = (tmp_path / "rows.jsonl").read_bytes()
    with pytest.raises(tokenmill.UsageError, match="is an input of"):
        tokenmill.export(store, tmp_path / "rows.jsonl", "jsonl")
    assert (tmp_path / "rows.jsonl").read_bytes() == corpus
