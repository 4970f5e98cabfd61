"""What a release offered is still offered: every public name, member, argument and flag, with its default.

Each file in `released/` is what this module prints when it is run as a script with that release installed.
"""

import inspect
import json
from pathlib import Path

import pytest

import tokenmill
from tokenmill.cli import cli

RELEASES = sorted(Path(__file__).with_name("released").glob("*.json"))
STORE = Path(__file__).parents[1] / "stores/version-1"


def parameters(function):
    """List the parameters as they are written, without types. Those that a caller can give by position come first."""
    signature = inspect.signature(function)
    written = [parameter.replace(annotation=parameter.empty) for parameter in signature.parameters.values()]
    return [f"*, {each}" if each.kind is each.KEYWORD_ONLY else str(each) for each in written]


def members(kind):
    """Yield the name and the parameters of each public member."""
    for name in dir(kind):
        member = getattr(kind, name)
        if not name.startswith("_") or name in ("__init__", "__call__", "__getitem__", "__len__", "__enter__"):
            yield name, parameters(member) if inspect.isfunction(member) or inspect.ismethod(member) else []


def interface():
    found = {}
    store = tokenmill.load(STORE)
    returned = {"load()": type(store), "load_tokenizer()": type(tokenmill.load_tokenizer(store.tokenizer_path))}
    packages = [tokenmill, tokenmill.corpora, tokenmill.workers, tokenmill.writers]
    public = {f"{package.__name__}.{name}": getattr(package, name) for package in packages for name in package.__all__}
    for name, value in (public | returned).items():
        found[name] = parameters(value) if inspect.isfunction(value) else []
        if inspect.isclass(value) and not issubclass(value, Exception):
            found |= {
                f"{name}.{member}": each for member, each in members(value) if member != "__init__" or name in public
            }
    found |= {f"--corpus {name}": [] for name in tokenmill.corpora.NAMED_CORPORA}
    for name, command in cli.commands.items():
        for flag in command.params:
            for spelling in [*flag.opts, *flag.secondary_opts]:
                found[f"tokenmill {name} {spelling}"] = [f"*, {choice}" for choice in getattr(flag.type, "choices", ())]
    return found


# The first are spelled out now, and CHANGELOG.md has the new defaults of the others.
CHANGED = {"**options", "*, overflow='split'", "*, shuffle=False"}


def by_position(written):
    return [each for each in written if not each.startswith("*")]


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.stem)
def test_nothing_is_gone_or_changed(release):
    today = interface()
    released = json.loads(release.read_text())
    released.pop("tokenmill.Mix.__init__", None)  # which only `mix` can call
    assert [name for name in released if name not in today] == []
    for name, written in released.items():
        assert set(written) - CHANGED <= set(today[name]), name
        assert by_position(today[name])[: len(by_position(written))] == by_position(written), name


if __name__ == "__main__":
    print("{\n" + ",\n".join(f"{json.dumps(name)}: {json.dumps(each)}" for name, each in interface().items()) + "\n}")
