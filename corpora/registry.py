"""Finds a reader class by name, in a file or in a module."""

import importlib
import importlib.util
import os
import sys
from pathlib import Path
from types import ModuleType

from tokenmill.core.errors import TokenmillError, UsageError, users_traceback
from tokenmill.corpora import named
from tokenmill.corpora.base import CORPORA_BY_NAME, DataReader
from tokenmill.corpora.chat.readers import Alpaca, Chat, NemoChat, PromptCompletion

NAMED_CORPORA = CORPORA_BY_NAME  # a user may add to it, as in GLM
NAMED_CORPORA |= {
    "text": named.Text,
    "store": named.Stored,
    "wikipedia": named.wikipedia,
    "wikipedia-key": named.KeyReader,
    "stories": named.Stories,
    "test": named.TestDataset,
    "wikibook": named.BertData,
    "bert-base": named.BertBaseData,
    "bert-large": named.BertLargeData,
    "openwebtext": named.OpenWebText,
    "cc-news": named.CCNews,
    "pile": named.Pile,
    "zhihu": named.zhihu,
    "zhidao": named.zhidao,
    "baike": named.baike,
    "wudao": named.WuDaoCorpus,
    "advertisegen": named.AdvertiseGen,
    "wikiextractor": named.WikiExtractor,
    "p3": named.P3,
    "chat": Chat,
    "alpaca": Alpaca,
    "completion": PromptCompletion,
    "nemo-chat": NemoChat,
}


def find_corpus(corpus: str | type[DataReader]) -> type[DataReader]:
    """Return the class that `corpus` names: a reader class, a built-in name, `FILE.py:Class` or `module:Class`."""
    found: object = corpus
    if isinstance(corpus, str):
        if corpus in NAMED_CORPORA:
            return NAMED_CORPORA[corpus]
        place, _, name = corpus.rpartition(":")
        if not place:
            names = ", ".join(NAMED_CORPORA)
            raise UsageError(f"There is no corpus {corpus!r}. Give FILE.py:Class, module:Class or one of: {names}.")
        module = _import(place)
        if not hasattr(module, name):
            own = [
                key for key, value in vars(module).items() if _is_reader(value) and value.__module__ == module.__name__
            ]
            raise UsageError(f"{place} has no {name!r}. Its readers are: {', '.join(own) or 'none'}.")
        found = getattr(module, name)
    if not _is_reader(found):
        raise UsageError(f"{corpus!r} is not a subclass of tokenmill.corpora.DataReader.")
    return found  # type: ignore[return-value]


def _is_reader(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, DataReader)


def _import(place: str) -> ModuleType:
    is_file = place.endswith(".py")
    if is_file and not os.path.isfile(place):
        raise UsageError(f"{place} does not exist. Check the path given to --corpus.")
    # Last on the path, so that a reader can import its neighbours but none of them hides a library.
    sys.path.append(os.path.abspath(os.path.dirname(place) if is_file else ""))
    try:
        return _run_file(Path(place)) if is_file else importlib.import_module(place)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{place}.".startswith(f"{error.name}."):
            raise UsageError(f"There is no module {place!r}. For a file, write FILE.py:Class.") from None
        raise TokenmillError(f"Importing {place} failed:\n{users_traceback(error)}") from None


def _run_file(path: Path) -> ModuleType:
    # Under a name of its own, since the file may well be called json.py. Pickle looks classes up by that name.
    spec = importlib.util.spec_from_file_location(f"_reader_{path.stem.replace('.', '_')}", path.absolute())
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
