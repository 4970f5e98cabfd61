"""The README's and the docs' examples run."""

import re
import shlex
import subprocess
import sys

from helpers import ROOT, run


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def test_examples(tmp_path, gpt2):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    commands = re.findall("scripts/run (.*)", "".join(blocks(ROOT / "README.md", "sh")))
    for command in commands:
        run(*shlex.split(command), cwd=tmp_path)
    for page in sorted(ROOT.glob("docs/*.md")):
        for command in re.findall("^tokenmill (.*example.*)", "".join(blocks(page, "sh")), re.MULTILINE):
            run(*shlex.split(command), cwd=tmp_path)
    programs = [block for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")] for block in blocks(page, "python")]
    subprocess.run([sys.executable, "-c", "\n".join(programs)], cwd=tmp_path, check=True)
    assert commands and (ROOT / "examples/recipes.py").read_text() in programs
