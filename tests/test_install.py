"""Installed outside the checkout, the package runs the main job."""

import os
import shutil
import subprocess
import sys
import venv
import zipfile

import pytest
from helpers import ROOT, tokens

import tokenmill


def call(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


@pytest.fixture
def clone(tmp_path):
    """The working tree as a repository whose symlinks are plain files, as some file systems have them."""
    clone = tmp_path / "clone"
    leave_out = shutil.ignore_patterns(".*", "*.egg-info", "__pycache__", "*.lazy", "build", "dist")
    shutil.copytree(ROOT, clone, symlinks=True, ignore=leave_out)
    for link in [path for path in (clone / "tokenmill").iterdir() if path.is_symlink()]:
        target = os.readlink(link)
        link.unlink()
        link.write_text(target)
    return clone


@pytest.mark.heavy
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_install(source, clone, tmp_path, gpt2, encode):
    if source == "wheel":
        call(sys.executable, "-m", "build", "--outdir", tmp_path / "dist", clone)  # by way of the sdist
        (requirement,) = (tmp_path / "dist").glob("*.whl")
        assert {name.split("/")[0].split("-")[0] for name in zipfile.ZipFile(requirement).namelist()} == {"tokenmill"}
    else:
        git = ["git", "-C", clone, "-c", "user.name=test", "-c", "user.email=test@example.com"]
        for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "Test"]):
            call(*git, *arguments)
        requirement = f"git+{clone.as_uri()}"

    environment = tmp_path / "environment"
    venv.create(environment)
    python = environment / "bin/python"
    call(sys.executable, "-m", "pip", "--python", python, "install", "--quiet", requirement)
    shutil.rmtree(clone)

    (tmp_path / "rows.jsonl").write_text('{"text": "Hello, mill."}\n')
    call(environment / "bin/tokenmill", "build", "rows.jsonl", "-o", "out", "-t", "gpt2", cwd=tmp_path)
    assert tokens(tokenmill.load(tmp_path / "out")) == [encode("Hello, mill.")]
    report = [environment / "bin/tokenmill", "report", "out", "-o", "out.html"]
    assert "matplotlib>=" in subprocess.run(report, cwd=tmp_path, capture_output=True, text=True).stderr
    assert list(environment.glob("lib/*/site-packages/tokenmill/inspection/report.html"))
    assert str(environment) in call(python, "-c", "import tokenmill.corpora as c; print(c.__file__)", cwd=tmp_path)
