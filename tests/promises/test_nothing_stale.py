"""An output is current only if all that it was made of is unchanged, and so is the output itself."""

import json
import os
import pickle
import resource
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import documents, litter_in, mostly_heavy, mounted, random_texts, run, tokens, write_jsonl

import tokenmill
from tokenmill.core import resources
from tokenmill.recipe import run_recipe
from tokenmill.training.plan import packing
from tokenmill.writers.store import integrity
from tokenmill.writers.store.manifest import sealed

TEXTS = {name: [f"{name} {text}" for text in random_texts(60, seed)] for seed, name in enumerate("ab")}
RECIPE = """
tokenizer = "gpt2"
workers = 0
[stores.a]
inputs = "raw/a"
source_name = "most"
[stores.b]
inputs = "raw/b"
source_name = "least"
[select]
dedup = true
[export]
output = "mix.pkl"
format = "pickle"
tokens = 2000
source = { most = 9, least = 1 }
"""


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def overwrite_with_zeros(path):
    status = path.stat()
    with path.open("r+b") as file:
        file.write(bytes(status.st_size))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


class TestRecipe:
    @pytest.fixture(autouse=True)
    def project(self, in_an_empty_folder, gpt2, monkeypatch):
        monkeypatch.setattr(sys, "argv", ["tokenmill", "run", "recipe.toml"])
        for name, texts in TEXTS.items():
            for half in range(2):
                write_jsonl(Path(f"raw/{name}/{half}.jsonl"), documents(texts[half::2]))
        self.run()

    def run(self, *edits, overwrite=False):
        text = RECIPE
        for old, new in edits:
            text = text.replace(old, new)
        Path("recipe.toml").write_text(text)
        run_recipe(Path("recipe.toml"), dry_run=False, quiet=True, overwrite=overwrite)
        return pickle.loads(Path("mix.pkl").read_bytes())

    def test_swapped_sources_swap_the_mix(self, encode):
        def share_of_a(rows):
            return sum(len(row) for row in rows if row[:1] == encode("a")) / 2000

        assert share_of_a(self.run()) == pytest.approx(0.9, abs=0.02)
        swap = [('= "most"', '= "x"'), ('= "least"', '= "most"'), ('= "x"', '= "least"')]
        assert share_of_a(self.run(*swap)) == pytest.approx(0.1, abs=0.02)

    def test_a_typo_leaves_the_store(self):
        with pytest.raises(tokenmill.TokenmillError, match="is bad"):
            self.run(("workers = 0", 'text_key = "txet"'))
        assert len(tokenmill.load("a.lazy")) == 60
        self.run()
        assert not litter_in(Path())

    def test_raw_files_may_all_go_but_not_some(self):
        os.remove("raw/a/0.jsonl")
        with pytest.raises(tokenmill.TokenmillError, match=r"(?s)raw/a/0.jsonl is gone.*--overwrite"):
            self.run()
        os.remove("raw/a/1.jsonl")
        shutil.rmtree("raw/b")
        assert sum(map(len, self.run(("2000", "1000")))) == pytest.approx(1000, abs=20)
        with pytest.raises(tokenmill.TokenmillError, match="--min-tokens was 0"):
            self.run(("workers = 0", "min_tokens = 5"))
        assert len(tokenmill.load("a.lazy")) == 60
        write_jsonl(Path("raw/a/1.jsonl"), documents(TEXTS["a"][1::2]))
        self.run(overwrite=True)
        assert len(tokenmill.load("a.lazy")) == 30

    def test_a_file_that_the_recipe_leaves_out_may_go(self):
        self.run(('"raw/a"', '"raw/a/1.jsonl"'))
        assert len(tokenmill.load("a.lazy")) == 30

    def test_another_commands_store_is_not_taken_over(self, build, monkeypatch):
        with monkeypatch.context() as patch:
            patch.setattr(sys, "argv", ["tokenmill", "build"])
            build([write_jsonl(Path("other/0.jsonl"), documents(["mine"]))], output="a.lazy", overwrite=True)
        with pytest.raises(tokenmill.TokenmillError, match=r"(?s)other/0.jsonl is not the recipe's.*--overwrite"):
            self.run()
        self.run(overwrite=True)
        assert len(tokenmill.load("a.lazy")) == 60

    @pytest.mark.parametrize(
        "path", mostly_heavy(["a.lazy/text", "selected.lazy/text", "a.lazy/text.len.pkl", "mix.pkl"])
    )
    def test_a_damaged_output_is_made_again(self, path):
        good = Path(path).read_bytes()
        for damage in (os.remove, lambda path: os.truncate(path, 10), overwrite_with_zeros):
            damage(Path(path))
            self.run()
            assert Path(path).read_bytes() == good


@pytest.mark.parametrize("step", [tokenmill.merge, lambda *a, **k: tokenmill.select(*a, dedup=True, **k)])
@pytest.mark.parametrize("change", mostly_heavy([{"source_name": "new"}, {"id_key": "other"}]))
def test_a_copy_of_a_store_that_has_changed_is_stale(step, change, build):
    rows, settings = [{"text": "mill", "id": 1, "other": 2}], {"output": "in", "id_key": "id", "overwrite": True}
    step(build(rows, **settings), "out")
    step(build(rows, **settings), "out")
    store = build(rows, **settings | change)
    with pytest.raises(tokenmill.TokenmillError, match="its stores have changed"):
        step(store, "out")
    copy = step(store, "out", overwrite=True)
    assert (copy.origin(0), copy.id(0)) == (store.origin(0), store.id(0))


class TestSavedPlan:
    @pytest.fixture
    def mix(self, build):
        store = build(documents(TEXTS["a"]), output="store")
        return lambda **more: tokenmill.mix(store, **{"plan_folder": "plans", "eos": True, "quiet": True, **more})

    def test_a_sound_plan_and_its_stores_are_not_read_again(self, mix, monkeypatch):
        mix()
        read, real = [], integrity._mismatches
        monkeypatch.setattr(integrity, "_mismatches", lambda checksums: read.extend(checksums) or real(checksums))
        assert len(pickle.loads(pickle.dumps(mix()))) == 60
        assert {path.parent.name for path in read} == {"tokenizer"}

    def test_a_store_of_zeros_is_refused(self, mix):
        pickled = pickle.dumps(mix())
        overwrite_with_zeros(Path("store/text"))
        for attempt in (mix, lambda: pickle.loads(pickled)):
            with pytest.raises(tokenmill.TokenmillError, match="text does not match its checksum"):
                attempt()

    def test_a_damaged_plan_is_made_again(self, mix, encode):
        for path in sorted(mix().plan_path.iterdir()):
            data = bytearray(path.read_bytes())
            data[-10] ^= 1
            path.write_bytes(data)
            assert [row["input_ids"].tolist() for row in mix()] == [[*encode(text), 50256] for text in TEXTS["a"]]

    def test_a_full_disk_is_named(self, mix, tmp_path):
        with mounted(tmp_path / "disk", "-t", "tmpfs", "-o", "size=64k", "tmpfs") as disk:  # noqa: SIM117
            with pytest.raises(tokenmill.TokenmillError, match=r"The disk of .* is full"):
                mix(plan_folder=disk, tokens="2M")

    def test_a_plan_past_the_cgroups_memory_is_refused(self, mix, monkeypatch):
        Path("membership").write_text("0::/job\n")
        write_jsonl(Path("job/memory.max"), [1_000_000])
        monkeypatch.setattr(packing, "memory_limit", lambda: resources.memory_limit(Path("membership"), Path()))
        with pytest.raises(tokenmill.UsageError, match=r"may have 1\.00MB"):
            mix(tokens="10M")

    @pytest.mark.heavy
    def test_so_is_one_past_the_rlimit(self, mix):
        def limit():
            resource.setrlimit(resource.RLIMIT_DATA, (1 << 29, 1 << 29))

        arguments = ["export", "store", "--format", "megatron", "--tokens", "5B", "--dry-run"]
        assert "ulimit" in run(*arguments, status=1, preexec_fn=limit).stderr


@pytest.mark.parametrize("shards", [None, 2])
def test_a_loaded_store_stays_whole_or_raises(shards, build, encode):
    def rebuild(name):
        rows = [{"text": text, "id": f"{name}{number}"} for number, text in enumerate(TEXTS[name])]
        return build(write_jsonl(Path(f"{name}.jsonl"), rows), output="s", id_key="id", shards=shards, overwrite=True)

    store = rebuild("a")
    pickled = pickle.dumps(store)
    rebuild("b")
    for attempt in [lambda: pickle.loads(pickled), *([lambda: store.id(59)] if shards else [])]:
        with pytest.raises(tokenmill.TokenmillError, match="has changed since it was opened"):
            attempt()
    if not shards:
        assert (tokens(store), store.id(59)) == (list(map(encode, TEXTS["a"])), "a59")
        assert store.origin(59)[1:3] == ("a.jsonl", 60)


@pytest.mark.heavy
def test_a_scripts_arguments_are_not_recorded_or_shown():
    Path("job.py").write_text("import tokenmill; tokenmill.build([{'text': 'a'}], 'out', tokenize=False, workers=0)")
    subprocess.run([sys.executable, "job.py", "--hf-token", "s3cret"], check=True)
    manifest = Path("out/manifest.json")
    assert b"s3cret" not in manifest.read_bytes()
    as_before = b'"command": ' + json.dumps(["job.py", "--hf-token", "s3cret"]).encode()
    manifest.write_bytes(sealed(manifest.read_bytes().replace(b'"command": []', as_before)))
    run("report", "out", "-o", "out.html")
    assert b"s3cret" in manifest.read_bytes() and "s3cret" not in Path("out.html").read_text()
    run("merge", "out", "-o", "copy")
    assert tokenmill.load("copy").manifest["run"]["command"][1:] == ["merge", "out", "-o", "copy"]
