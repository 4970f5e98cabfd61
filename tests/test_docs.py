"""The README's and the docs' examples run, and their links lead somewhere."""

import inspect
import re
import shlex
import shutil
import subprocess
import sys

import pytest
from helpers import ROOT, blocks_in, run

import tokenmill

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(language):
    """The recipes for trainers need a model, and are run by test_training.py."""
    pages = [page for page in PAGES if (page.name, language) != ("trainers.md", "python")]
    return [block for page in pages for block in blocks_in(page, language)]


@pytest.mark.heavy
def test_examples(tmp_path, gpt2):
    """A command that needs a cluster or the reader's own files is indented, and not fenced."""
    shutil.copytree(ROOT / "examples", tmp_path / "examples", ignore=shutil.ignore_patterns("stores"))
    for command in re.findall("^(?:scripts/run|tokenmill) (.*)", "".join(blocks("sh")), re.MULTILINE):
        run(*shlex.split(command), cwd=tmp_path)
    subprocess.run([sys.executable, "-c", "\n".join(blocks("python"))], cwd=tmp_path, check=True)
    assert (tmp_path / "report.html").exists() and (ROOT / "examples/recipes.py").read_text() in blocks("python")
    assert blocks("toml") == [(ROOT / "examples/pretrain.toml").read_text()]


def test_the_api_reference_has_every_public_name_and_keyword():
    named = set(re.findall(r"`(\w+)", (ROOT / "docs/api.md").read_text()))
    packages = [tokenmill, tokenmill.corpora, tokenmill.workers, tokenmill.writers]
    functions = [tokenmill.build, tokenmill.export, tokenmill.mix, tokenmill.select, tokenmill.merge]
    keywords = [name for function in functions for name in inspect.signature(function).parameters]
    assert {*keywords, *(name for package in packages for name in package.__all__)} - named <= {
        "inputs",
        "output",
        "stores",
    }


def test_links():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            headings = re.findall("^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
            assert not anchor or anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings], (
                anchor
            )
