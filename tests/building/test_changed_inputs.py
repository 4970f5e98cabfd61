"""A store is never a mix of two versions: of an input, or of `--exclude`."""

import gzip
import io
import os
import shutil
import zipfile
import zlib

import pytest
from helpers import contents, documents, files_in, jsonl, mostly_heavy, random_texts, tar, tokens, write_jsonl
from input_formats import FORMATS, parquet

import tokenmill
from tokenmill.building import builder
from tokenmill.corpora import DocumentReader
from tokenmill.workers.inputs.input_file import InputFile

TEXTS = [f"{number:05} {'grain ' * 20}" for number in range(3000)]
EDITED = [text.replace("grain", "flour") if 1000 < number < 2000 else text for number, text in enumerate(TEXTS)]


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def stop_at(build, out, small_pieces, monkeypatch):
    """Builds into `out` with a reader that fails once at a text, and returns a function that runs again."""

    class Stopping(DocumentReader):
        def document(self, row):
            if row["text"] == os.environ.get("STOP_AT"):
                raise tokenmill.TokenmillError("stopped")
            return row["text"]

    def stop_at(source, text):
        settings = {"output": out, "corpus": Stopping, "tokenize": False, "workers": 1}
        with monkeypatch.context() as patch, pytest.raises(tokenmill.TokenmillError, match="stopped"):
            patch.setenv("STOP_AT", text)
            build(source, **settings)
        return lambda: build(source, **settings)

    return stop_at


WRITERS = {
    "a.jsonl": jsonl,
    "a.gz": lambda rows: gzip.compress(jsonl(rows), 0, mtime=0),
    "a.csv": FORMATS["a.csv"],
    "a.parquet": lambda rows: parquet(rows, compression="none", row_group_size=100, write_statistics=False),
}


@pytest.mark.heavy
@pytest.mark.parametrize("name", WRITERS)
def test_an_input_that_is_rewritten_at_the_same_size_during_the_build(name, build, tmp_path, small_pieces):
    class Rewriting(DocumentReader):
        def document(self, row):
            if row["text"] == TEXTS[0]:
                with path.open("r+b") as file:
                    file.write(WRITERS[name](documents(EDITED * 4)))
            return row["text"]

    (path := tmp_path / name).write_bytes(WRITERS[name](documents(TEXTS * 4)))
    os.utime(path, (1, 1))
    with pytest.raises(tokenmill.TokenmillError, match="changed while it was read"):
        build(path, corpus=Rewriting, workers=1, tokenize=False, skip_bad_files=True, max_bad_rows="all")


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.parquet"])
@pytest.mark.heavy
def test_a_resume_sees_an_edit_in_the_middle_of_what_is_stored(name, stop_at, tmp_path):
    (path := tmp_path / name).write_bytes(WRITERS[name](documents(TEXTS)))
    again = stop_at(path, TEXTS[2500])
    path.write_bytes(WRITERS[name](documents(EDITED)))
    with pytest.raises(tokenmill.TokenmillError, match="has changed in the part that is stored"):
        again()
    path.write_bytes(WRITERS[name](documents(TEXTS)))
    assert tokens(again()) == TEXTS


def test_a_file_of_which_nothing_is_stored_may_change_between_runs(stop_at, build, tmp_path):
    files = [write_jsonl(tmp_path / name, documents(TEXTS[:500])) for name in "ab"]
    again = stop_at(files, TEXTS[400])
    write_jsonl(files[1], documents(TEXTS[:600]))
    store = again()
    assert tokens(store) == TEXTS[:500] + TEXTS[:600] and store.manifest["inputs"][1]["size"] == files[1].stat().st_size


class TestAppend:
    TEXTS = random_texts(50)

    @pytest.fixture
    def moved(self, build, out, tmp_path):
        build(write_jsonl(tmp_path / "in/a.jsonl", documents(self.TEXTS)).parent, output=out)
        return (tmp_path / "in").rename(tmp_path / "moved")

    @pytest.mark.parametrize("texts", [TEXTS[1:], TEXTS[:20] + TEXTS[21:], ["new", *TEXTS]])
    def test_a_moved_and_edited_file_is_refused(self, texts, moved, build, out):
        write_jsonl(moved / "a.jsonl", documents(texts))
        before = contents(out)
        with pytest.raises(tokenmill.TokenmillError, match=r"moved/a\.jsonl has changed"):
            build(moved, output=out, append=True)
        assert contents(out) == before

    def test_so_is_one_that_was_compressed(self, moved, build, out):
        (moved / "a.jsonl.gz").write_bytes(gzip.compress((moved / "a.jsonl").read_bytes()))
        with pytest.raises(tokenmill.TokenmillError, match="has changed"):
            build(moved / "a.jsonl.gz", output=out, append=True)

    def test_so_is_one_that_was_renamed_and_has_grown_at_its_top(self, moved, build, out):
        write_jsonl(moved / "b.jsonl", documents([*TEXTS[:500], *self.TEXTS]))
        with pytest.raises(tokenmill.TokenmillError, match=r"b\.jsonl has changed"):
            build(moved, output=out, append=True)

    def test_a_link_to_a_held_file_is_held(self, moved, build, out, tmp_path):
        (tmp_path / "current.jsonl").symlink_to(moved.rename(tmp_path / "in") / "a.jsonl")
        assert len(build(tmp_path / "current.jsonl", output=out, append=True)) == 50

    def test_a_renamed_file_is_held_and_other_rows_under_its_name_are_new(self, moved, build, out):
        (moved / "a.jsonl").rename(moved / "b.jsonl")
        write_jsonl(moved / "a.jsonl", documents([self.TEXTS[0], *random_texts(9, seed=1)]))
        assert len(build(moved, output=out, append=True)) == 60


def test_another_exclude_is_refused_if_it_changes_an_archives_members(build, out, tmp_path):
    (path := tmp_path / "a.tar").write_bytes(tar({name: jsonl(documents([name])) for name in ("web", "valid")}))
    build(path, output=out)
    assert len(build(path, output=out, exclude=["test"])) == 2
    with pytest.raises(tokenmill.TokenmillError, match=r"member valid \(excluded\) is now skipped"):
        build(path, output=out, exclude=["val*"])


def redact(path):
    """Changes a word in the middle of a file, and keeps its size and its time of modification."""
    status, data = path.stat(), path.read_bytes()
    middle = data.index(b"grain", len(data) // 2)
    path.write_bytes(data[:middle] + b"XXXXX" + data[middle + 5 :])
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


UNCOMPRESSED = WRITERS | {name: FORMATS[name] for name in ("a.tar", "file.arrow")}


@pytest.mark.parametrize("name", UNCOMPRESSED)
@pytest.mark.parametrize("more", mostly_heavy([{}, {"shards": 3}, {"append": True}]), ids=["again", "shards", "append"])
def test_a_redaction_is_noticed_and_a_copy_is_not(name, more, build, out, tmp_path):
    (path := tmp_path / name).write_bytes(UNCOMPRESSED[name](documents(TEXTS * 6)))
    settings = {"output": out, "tokenize": False, **more}
    (recorded,) = build(path, **settings).manifest["inputs"]
    assert list(recorded["hashed"]) == [0, path.stat().st_size, zlib.crc32(path.read_bytes())]
    before = files_in(out)
    shutil.copy(path, tmp_path / "copy")
    (tmp_path / "copy").replace(path)
    build(path, **settings)
    redact(path)
    with pytest.raises(tokenmill.TokenmillError, match=rf"{name} has changed"):
        build(path, **settings)
    assert files_in(out) == before


def test_an_input_is_hashed_again_only_once_after_a_touch(build, out, tmp_path, monkeypatch):
    path, reads, span = write_jsonl(tmp_path / "a.jsonl", documents(TEXTS)), [], InputFile.span
    build(path, output=out)
    monkeypatch.setattr(InputFile, "span", lambda *arguments: reads.append(1) or span(*arguments))
    build(path, output=out)
    assert not reads
    path.touch()
    build(path, output=out), build(path, output=out)
    assert len(reads) == 1


def zipped(data):
    with zipfile.ZipFile(sink := io.BytesIO(), "w") as archive:
        archive.writestr("rows.jsonl", data)
    return sink.getvalue()


@pytest.mark.parametrize("pack", [lambda data: gzip.compress(data, 0), zipped], ids=["gzip", "zip"])
@pytest.mark.parametrize("cure", ["copy", "skip", "skip at once"])
@pytest.mark.heavy
def test_no_row_of_a_corrupt_stream_is_kept(pack, cure, build, out, tmp_path, small_pieces, monkeypatch):
    monkeypatch.setattr(builder, "CHECKPOINT_INTERVAL_S", 0)
    paths = [write_jsonl(tmp_path / "first", documents(EDITED[:100])), tmp_path / "second"]
    paths[1].write_bytes(pack(jsonl(documents(TEXTS * 2))))
    good = shutil.copy2(paths[1], tmp_path / "good")
    redact(paths[1])
    settings = {"tokenize": False, "skip_bad_files": cure != "copy"}
    if cure != "skip at once":
        with pytest.raises(tokenmill.TokenmillError, match="Cannot read"):
            build(paths, output=out, tokenize=False)
    if cure == "copy":
        shutil.copy2(good, paths[1])
    assert tokens(build(paths, output=out, **settings)) == EDITED[:100] + TEXTS * 2 * (cure == "copy")
    assert contents(out) == contents(build(paths, **settings).path)


def test_the_sound_members_of_a_corrupt_stream_are_kept(tmp_path):
    (path := tmp_path / "a.gz").write_bytes(b"".join(UNCOMPRESSED["a.gz"](documents(each)) for each in (["a"], TEXTS)))
    redact(path)
    for source in (path, path.open("rb")):
        assert tokens(tokenmill.stream(source, tokenize=False, skip_bad_files=True)) == ["a"]
