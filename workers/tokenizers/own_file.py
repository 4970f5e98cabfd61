"""Holds what `AutoTokenizer` made of a model to the model's own `tokenizer.json`.

transformers 5 rebuilds a tokenizer from the class that its configuration names, which is not always the right one.
"""

import unicodedata
from collections import Counter
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path

from tokenmill.core.console import warn
from tokenmill.core.errors import TokenmillError
from tokenmill.workers.tokenizers.engine import probe_texts
from tokenmill.workers.tokenizers.references import Reference, TokenizersReference, serialize
from tokenmill.workers.tokenizers.resolved import model_folder

_PLAIN_TEXTS = [
    "The old mill turns 24 hours a day, doesn't it?",
    "Die Mühle am Fluß, le moulin à café",
    "磨坊 的 水车 かな 한글",
    "мельница طاحونة चक्की",
]


def compare_with_own_file(name: str, loaded: Reference) -> str | None:
    """Raise an error if `loaded` loses text that the model's file keeps. Describe any other difference."""
    from tokenizers import Tokenizer

    path = _own_file(name)
    if path is None or not path.is_file():
        return None
    try:
        own = TokenizersReference(serialize(Tokenizer.from_file(str(path))))
    except Exception as error:  # `tokenizers` raises the base class
        return f"that file does not even load ({error})"
    for text in _PLAIN_TEXTS:
        kept, left = (own.decode(each.encode(text, False)) for each in (own, loaded))
        if (_substance(kept) & _substance(text)) - _substance(left):
            raise TokenmillError(
                f"transformers {version('transformers')} loads {name} wrongly, and would lose text: {text!r} becomes "
                f"{left!r}. The model's own tokenizer.json keeps it. {_cure(name)}"
            )

    # Unigram's ties, as within `-------`, go by the last bit of a score, which depends on who parsed the file.
    order = sorted if own.model_settings["type"] == "Unigram" else list

    def differs(text: str) -> bool:
        return bool(order(own.encode(text, False)) != order(loaded.encode(text, False)))

    differing = next(filter(differs, [*_PLAIN_TEXTS, *probe_texts([])]), None)
    return None if differing is None else f"the two give other ids for {_shortened(differing, differs)!r}"


def _shortened(text: str, differs: Callable[[str], bool]) -> str:
    """Return a short part of the text that still shows the difference."""
    while shorter := next(filter(differs, filter(None, [text[:-1], text[1:]])), None):
        text = shorter
    return text


def warn_of_difference(name: str, difference: str | None) -> None:
    if difference:
        warn(
            f"Warning: transformers {version('transformers')} departs from the tokenizer.json of {name}: "
            f"{difference}. The ids of transformers are used. {_cure(name)}"
        )


def _own_file(name: str) -> Path | None:
    folder = model_folder(name)
    return folder and folder / "tokenizer.json"


def _cure(name: str) -> str:
    return (
        f"For the file's ids, give -t {_own_file(name)}; or, to keep the chat template, a copy of its folder with "
        '"tokenizer_class": "PreTrainedTokenizerFast" in tokenizer_config.json.'
    )


def _substance(text: str) -> Counter[str]:
    """Count a text's letters, digits and gaps between words. A model's settings may well drop case and accents."""
    words = unicodedata.normalize("NFKD", text.casefold()).split()
    return Counter(character for character in " ".join(words) if character.isalnum() or character == " ")
