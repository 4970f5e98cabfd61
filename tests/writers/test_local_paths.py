"""A store or an output that is named by a URL is refused, and never taken for a local folder."""

from pathlib import Path

import pytest
from click.testing import CliRunner
from helpers import documents

import tokenmill
from tokenmill.cli import cli
from tokenmill.writers import LazyLoader, LazyWriter, exists_lazy, exists_scatter

URL = "s3://bucket/data.lazy"
CURE = f"{URL} is a URL, and only a build's inputs may be. Name a local path"


@pytest.fixture
def here(tmp_path, monkeypatch, build):
    """A working folder with a store, and another where the URL would lead if it were taken for a path."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:9")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "dummy")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "dummy")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    store = build(documents(["one", "two"]), output=tmp_path / "a.lazy")
    tokenmill.merge(store, tmp_path / URL, quiet=True)
    before = sorted(tmp_path.rglob("*"))
    yield
    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.usefixtures("here")
def test_commands_refuse_a_url_before_they_look_at_their_inputs():
    for command in [
        "build missing -t missing -o {}",
        "build missing -t missing -o {} --shards 2",
        "build missing -t missing -o {} --dry-run",
        "submit --tasks 2 --dry-run build missing -t missing -o {}",
        "export missing -o {} --format parquet",
        "export {} -o out --format parquet",
        "merge missing -o {}",
        "merge a.lazy {} -o out",
        "show {}",
        "stats {}",
        "verify {}",
        "status {}",
        "export {}?signature=secret -o out --format parquet",
        "report {} -o out.html",
        "report a.lazy -o {}",
        "train-tokenizer missing -o {}",
        "clean-chat --dataset_file missing --model_name missing --output_file {}",
        "merge-p3 --p3_processed_train_dataset_path missing --p3_processed_merged_train_dataset_path {}",
        "text-to-mindrecord --output_file {}",
        "wiki-to-pickle --output-file-path {}",
    ]:
        result = CliRunner().invoke(cli, command.format(URL).split())
        assert (result.exit_code, CURE in result.output) == (2, True), (command, result.output)


@pytest.mark.usefixtures("here")
@pytest.mark.parametrize("name", [URL, Path(URL)])
def test_functions_and_glms_classes_refuse_a_url(name):
    for use in [tokenmill.load, LazyLoader, exists_lazy, exists_scatter, lambda name: LazyWriter(name, "text")]:
        with pytest.raises(ValueError, match=CURE):
            use(name)
    with pytest.raises(ValueError, match=CURE):
        tokenmill.export("a.lazy", name, "parquet")
