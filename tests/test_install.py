"""Installed outside the checkout, the package runs the main job."""

import os
import re
import shutil
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest
from environments import call, make_environment
from helpers import ROOT, tokens

import tokenmill
from tokenmill.core.errors import EXTRAS


@pytest.fixture(autouse=True)
def outside_the_checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    (tmp_path / "rows.jsonl").write_text('{"text": "Hello, mill."}\n')


def cure(*command):
    """Runs a command that lacks an extra, then the command that its error names, and then the first again."""
    refusal = subprocess.run(command, capture_output=True, text=True)
    assert refusal.returncode == 1 and "Traceback" not in refusal.stderr
    hint = refusal.stderr.partition("Install it with: ")[2]
    call(hint, shell=True)
    call(*command)
    return hint


@pytest.fixture
def clone(tmp_path):
    """The working tree as a repository whose symlinks are plain files, as some file systems have them."""
    clone = tmp_path / "clone"
    leave_out = shutil.ignore_patterns(".*", "*.egg-info", "__pycache__", "*.lazy", "*.so", "build", "dist")
    shutil.copytree(ROOT, clone, symlinks=True, ignore=leave_out)
    for link in [path for path in (clone / "tokenmill").iterdir() if path.is_symlink()]:
        target = os.readlink(link)
        link.unlink()
        link.write_text(target)
    return clone


@pytest.mark.heavy
@pytest.mark.parametrize(("source", "installer"), [("wheel", "pip"), ("git", "uv")])
def test_install(source, installer, clone, tmp_path, gpt2, encode, monkeypatch):
    if source == "wheel":
        call(sys.executable, "-m", "build", "--outdir", tmp_path / "dist", clone)  # by way of the sdist
        (requirement,) = (tmp_path / "dist").glob("*.whl")
        assert "-cp310-abi3-" in requirement.name
        assert {name.split("/")[0].split("-")[0] for name in zipfile.ZipFile(requirement).namelist()} == {"tokenmill"}
    else:
        git = ["git", "-C", clone, "-c", "user.name=test", "-c", "user.email=test@example.com"]
        for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "Test"]):
            call(*git, *arguments)
        requirement = f"git+{clone.as_uri()}"

    environment = tmp_path / "environment"
    venv.create(environment)
    python = environment / "bin/python"
    call(sys.executable, "-m", "pip", "--python", python, "install", "--quiet", "--no-compile", requirement)
    shutil.rmtree(clone)

    call(environment / "bin/tokenmill", "build", "rows.jsonl", "-o", "out", "-t", "gpt2")
    assert tokens(tokenmill.load(tmp_path / "out")) == [encode("Hello, mill.")]
    assert tokenmill.load(tmp_path / "out").manifest["run"]["engine"] == "kernel"
    # This environment has no pip of its own, so the error must name an installer that is on the PATH.
    (tools := tmp_path / "tools").mkdir()
    (tools / installer).symlink_to(Path(sys.executable).with_name(installer))
    monkeypatch.setenv("PATH", f"{tools}{os.pathsep}{os.defpath}")
    assert cure(environment / "bin/tokenmill", "report", "out", "-o", "out.html").startswith(installer)
    assert "Hello" in (tmp_path / "out.html").read_text()
    assert str(environment) in call(python, "-c", "import tokenmill.corpora as c; print(c.__file__)")


@pytest.mark.heavy
def test_an_install_with_no_compiler_works_and_says_how_to_get_the_kernel(clone, tmp_path, gpt2, encode, monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    call(sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", tmp_path / "site", clone)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    command = [sys.executable, "-m", "tokenmill", "build", "rows.jsonl", "-o", "out", "-t", "gpt2"]
    first_line = subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()[0]
    assert "runs on fastokens" in first_line and "install a C compiler" in first_line
    assert tokens(tokenmill.load(tmp_path / "out")) == [encode("Hello, mill.")]


@pytest.fixture
def bucket(monkeypatch):
    """A folder on an S3 server of our own, which holds the rows."""
    import boto3
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.get_host_and_port()[1]}")
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(name, "dummy")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    client = boto3.Session().client("s3", region_name="us-east-1")
    client.create_bucket(Bucket="grain")
    client.upload_file("rows.jsonl", "grain", "rows.jsonl")
    yield "s3://grain"
    server.stop()


@pytest.mark.heavy
@pytest.mark.skipif(sys.version_info >= (3, 13), reason="MindSpore has no build for this Python")
def test_a_training_environment_keeps_its_versions(clone, bucket, tmp_path, encode):
    python = make_environment(tmp_path / "environment", ["pip", "transformers==4.57.6", "protobuf==6.33.6"])
    command = python.with_name("tokenmill")

    def versions():
        return re.findall(
            r"^(?:transformers|tokenizers|huggingface.hub|protobuf)==.*", call(python, "-m", "pip", "freeze"), re.M
        )

    before = versions()
    call(python, "-m", "pip", "install", "--quiet", "--no-compile", clone)
    cure(command, "build", f"{bucket}/rows.jsonl", "-o", "out", "-t", "gpt2")
    cure(command, "report", "out", "-o", "out.html")
    assert versions() == before
    cure(command, "export", "out", "-o", "out.mindrecord", "--format", "mindrecord")
    call(python, "-m", "pip", "install", "--quiet", f"{clone}[{','.join(EXTRAS)}]")
    call(python, "-m", "pip", "check")
    assert len(before) == 4 and {each.split("==")[0] for each in {*before} - {*versions()}} <= {
        "protobuf"
    }  # MindSpore's
    assert tokens(tokenmill.load("out")) == [encode("Hello, mill.")]
