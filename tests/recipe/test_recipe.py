"""`tokenmill run` against the commands that it stands for."""

import os
import re
import shutil

import pytest
from helpers import SLOW_READER, contents, documents, files_in, random_texts, run, started, wait_until, write_jsonl

import tokenmill
from tokenmill.recipe import read_recipe, run_recipe

RECIPE = """
tokenizer = "gpt2"
folder = "stores"
id_key = "id"

[stores.web]
inputs = ["web/"]
where = "score >= 3"

[stores.code]
inputs = ["repos/**/*.jsonl"]
shards = 2

[select]
dedup = true
drop_ids = ["takedown.txt"]

[export]
output = "mix"
format = "megatron"
eos = true
tokens = 1e3
source = { web = 0.8, code = 0.2 }
"""


@pytest.fixture
def project(tmp_path, gpt2, monkeypatch):
    folder = tmp_path / "project"
    for name, seed in [("web/a.jsonl", 1), ("repos/x/a.jsonl", 2), ("repos/y/b.jsonl", 3)]:
        texts = random_texts(40, seed) * 2
        write_jsonl(folder / name, [{"text": t, "score": n % 5, "id": f"{seed}-{n}"} for n, t in enumerate(texts)])
    (folder / "takedown.txt").write_text("1-3\n")
    (folder / "recipe.toml").write_text(RECIPE)
    monkeypatch.chdir(tmp_path)
    return folder


def edit(project, old, new):
    text = (project / "recipe.toml").read_text()
    assert old in text
    (project / "recipe.toml").write_text(text.replace(old, new))


def rewritten_by_a_run(project):
    files = {name: project / f"stores/{name}.lazy" for name in ("web", "code", "selected")} | {"mix": project}

    def times():
        found = {name: path.glob("mix.*" if name == "mix" else "**/manifest.json") for name, path in files.items()}
        return {name: [path.stat().st_mtime_ns for path in paths] for name, paths in found.items()}

    before = times()
    run_recipe(project / "recipe.toml", dry_run=False, quiet=True)
    return [name for name, after in times().items() if after != before[name]]


def test_a_recipe_gives_what_its_commands_give(project, tmp_path):
    run("run", "project/recipe.toml")
    assert rewritten_by_a_run(project) == []
    os.chdir(project)
    common = {"tokenizer": "gpt2", "id_key": "id", "quiet": True}
    web = tokenmill.build("web/", tmp_path / "web.lazy", where=["score >= 3"], source_name="web", **common)
    code = tokenmill.build("repos/**/*.jsonl", tmp_path / "code.lazy", source_name="code", **common)
    clean = tokenmill.select([web, code], tmp_path / "clean.lazy", dedup=True, drop_ids="takedown.txt")
    tokenmill.export(clean, tmp_path / "mix", "megatron", eos=True, tokens=1000, source={"web": 0.8, "code": 0.2})
    assert contents(project / "stores/web.lazy") == contents(web.path)
    assert contents(project / "stores/selected.lazy") == contents(clean.path)
    assert all((project / name).read_bytes() == (tmp_path / name).read_bytes() for name in ("mix.bin", "mix.idx"))


def test_the_seed_at_the_top_is_the_exports_too(project):
    edit(project, 'folder = "stores"', "seed = 7")
    assert read_recipe(project / "recipe.toml").export["seed"] == 7
    edit(project, "eos = true", "seed = 8")
    assert read_recipe(project / "recipe.toml").export["seed"] == 8


@pytest.mark.heavy
def test_a_second_run_redoes_only_what_changed(project, capsys):
    assert rewritten_by_a_run(project) == ["web", "code", "selected", "mix"]
    assert rewritten_by_a_run(project) == []
    edit(project, "0.8", "0.7")
    assert rewritten_by_a_run(project) == ["mix"]
    (project / "mix.idx").unlink()
    assert rewritten_by_a_run(project) == ["mix"]
    (project / "takedown.txt").write_text("1-4\n")
    assert rewritten_by_a_run(project) == ["selected", "mix"]
    edit(project, ">= 3", ">= 2")
    before = files_in(project)
    run_recipe(project / "recipe.toml", dry_run=True, quiet=False)
    assert files_in(project) == before
    said = capsys.readouterr().err
    assert re.search(r"web.lazy is to be made again:\s+- --where was", said) and "code.lazy is up to date" in said
    assert rewritten_by_a_run(project) == ["web", "selected", "mix"]
    write_jsonl(project / "repos/z/c.jsonl", [{"text": "a new file", "id": "new"}])
    assert rewritten_by_a_run(project) == ["code", "selected", "mix"]
    edit(project, "shards = 2", "workers = 1")
    assert rewritten_by_a_run(project)[0] == "code" and rewritten_by_a_run(project) == []


@pytest.mark.heavy
def test_a_recipe_does_not_build_from_its_own_export(project):
    edit(project, 'output = "mix"', 'output = "web/mix"')
    rewritten_by_a_run(project)
    with pytest.raises(tokenmill.UsageError, match=r"web/mix.bin is both"):
        rewritten_by_a_run(project)
    edit(project, 'inputs = ["web/"]', 'inputs = ["web/"]\nexclude = ["mix.*"]')
    assert "code" not in rewritten_by_a_run(project)


@pytest.mark.heavy
def test_a_later_phase_keeps_the_stores_that_a_receipt_without_its_usage_file_needs(project):
    edit(project, "tokens = 1e3", "tokens = 1e3\nsplit = { train = 1 }")
    rewritten_by_a_run(project)
    edit(project, 'output = "mix"', 'output = "second"\nafter = "mix.tokenmill.json"')
    assert rewritten_by_a_run(project) == [] and (project / "second_train.bin").exists()
    edit(project, ">= 3", ">= 2")
    (project / ".mix.tokenmill.json.usage").unlink()
    before = files_in(project)
    with pytest.raises(tokenmill.UsageError, match=r"would replace stores/selected.lazy"):
        rewritten_by_a_run(project)
    assert files_in(project) == before
    edit(project, "dedup = true", 'dedup = true\noutput = "stores/later.lazy"')
    assert rewritten_by_a_run(project) == ["web"]


@pytest.mark.heavy
def test_a_stopped_recipe_resumes(tmp_path, gpt2, encode):
    texts = random_texts(7000, max_words=200)
    write_jsonl(tmp_path / "rows.jsonl", documents(texts))
    (tmp_path / "slow.py").write_text(SLOW_READER)
    (tmp_path / "r.toml").write_text('[stores.a]\ninputs = "rows.jsonl"\ntokenizer = "gpt2"\ncorpus = "slow.py:Slow"')
    (tmp_path / "hold").touch()
    with started("run", tmp_path / "r.toml") as process:
        wait_until(lambda: list(tmp_path.glob("held-*")) and (tmp_path / "a.lazy/origins").exists())
        process.terminate()
        assert "A recipe resumes" in process.communicate()[1]
    (tmp_path / "hold").unlink()
    assert "Resuming a.lazy" in run("run", tmp_path / "r.toml").stderr
    assert len(tokenmill.load(tmp_path / "a.lazy")) == len(texts)


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("eos = true", "seq-length = 5\nshufle = true", "nearest is `seq_len`(.|\n)*nearest is `shuffle`"),
        ("[export]", "[exports]", "unknown key `exports`. The nearest is `export`"),
        ("shards = 2", "dedup = true", r"\[stores.code\] has the unknown key `dedup`. It belongs in \[select\]"),
        ("shards = 2", "overwrite = true", "sees to that itself"),
        ("eos = true", 'eos = "yes"', r"`eos` in \[export\] cannot be 'yes'"),
        ('format = "megatron"', "", "needs the key `format`"),
        ("stores.code", 'stores."../code"', "names a folder"),
        ("eos = true", "eos = tru", "is not TOML: .*line 21"),
        ('"megatron"', '"megatorn"', r"\[export\] There is no format"),
        ("eos = true", 'pack = "concat"', "needs --seq-len"),
        ("eos = true", 'after = "gone.json"', "gone.json does not exist"),
        ("eos = true", 'eos_token = "<|im_end|>"', "is not one token of gpt2"),
        ("code = 0.2", "cod = 0.2", "source names 'cod', and the sources are: web, code"),
        ('output = "mix"', 'output = "web/a.jsonl"', "both a file of the export and an input of stores/web.lazy"),
        ('output = "mix"', 'output = "stores/selected.lazy/mix"', "lies in the store stores/selected.lazy"),
        ('output = "mix"', 'output = "stores/web.lazy/mix"', "lies in the store stores/web.lazy"),
        ("eos = true", 'after = "mix.tokenmill.json"', "own receipt"),
        ("repos/", "repo/", r"\[stores.code\] .*repo/"),
        ("shards = 2", "shards = 0", "--shards is from 1"),
        ("shards = 2", "tokenize = false", "different tokenizers"),
        ('id_key = "id"', "", "Give that store an id_key"),
        ("takedown.txt", "taken.txt", "There is no file taken.txt"),
        ("dedup = true", 'drop_overlap = ["test.jsonl"]', r"\[select\] .*test.jsonl"),
    ],
)
def test_a_wrong_recipe_is_refused_before_any_work(project, old, new, message):
    edit(project, old, new)
    with pytest.raises(tokenmill.TokenmillError, match=message):
        run_recipe(project / "recipe.toml", dry_run=False, quiet=True)
    assert not (project / "stores").exists()


def test_a_stores_own_key_beats_the_default(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_jsonl(tmp_path / "rows.jsonl", [{"title": "Mills", "body": "Wheels"}])
    top = 'inputs = "rows.jsonl"\ntokenize = false\ntext_key = "title"\n'
    (tmp_path / "r.toml").write_text(top + '[stores.a]\n[stores.b]\ntext_key = "body"')
    run_recipe(tmp_path / "r.toml", dry_run=False, quiet=True)
    assert [tokenmill.load(name)[0]["tokens"] for name in ("a.lazy", "b.lazy")] == ["Mills", "Wheels"]


def test_a_store_as_an_input_may_be_deleted_afterwards(build, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    build([{"text": "Mills", "n": 3}], store_column="n", output="old.lazy")
    (tmp_path / "r.toml").write_text('[stores.new]\ninputs = "old.lazy"\ntokenize = false')
    run_recipe(tmp_path / "r.toml", dry_run=False, quiet=True)
    shutil.rmtree("old.lazy")
    run_recipe(tmp_path / "r.toml", dry_run=False, quiet=False)
    assert "is up to date" in capfd.readouterr().err and tokenmill.load("new.lazy").column("n").tolist() == [3]
