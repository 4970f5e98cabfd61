"""Finds the tokenizer in a folder that transformers cannot load, or could only guess at."""

import json
import re
from pathlib import Path

from tokenmill.core.errors import TokenmillError
from tokenmill.workers.tokenizers.makers import is_ranks_file
from tokenmill.workers.tokenizers.references import Reference, TokenizersReference, serialize

_CONFIG_FILES = ("tokenizer_config.json", "config.json", "added_tokens.json")
_END_OF_TEXT = "<|endoftext|>"
# Of the tokens that GPT-2's own pattern led to, next to none is cut by it. Of Qwen's, a sixth are.
_MAX_SHARE_OF_CUT_TOKENS = 0.01


def has_config(folder: Path) -> bool:
    return any((folder / name).is_file() for name in _CONFIG_FILES)


def lone_file(folder: Path) -> Path | None:
    """Return the one file that is the folder's tokenizer, or None if it takes several or is for transformers."""
    if (folder / "tokenizer.json").is_file():
        return None
    files = _named(folder, "*.tiktoken", "*.model", "*.model.v*")
    if has_config(folder):  # transformers knows what to add to a SentencePiece model, and guesses at a ranks file
        files = [file for file in files if is_ranks_file(_start_of(file))]
    files += _named(folder, "*tekken*.json")
    if len(files) > 1:
        names = ", ".join(file.name for file in files)
        raise TokenmillError(f"{folder} holds several tokenizers: {names}. Give -t one of these files.")
    return files[0] if files else None


def chat_template_in(folder: Path) -> str | dict[str, str] | None:
    jinja, config = folder / "chat_template.jinja", folder / "tokenizer_config.json"
    try:
        if jinja.is_file():
            return jinja.read_text(encoding="utf-8")
        found = json.loads(config.read_bytes()).get("chat_template") if config.is_file() else None
        return {each["name"]: each["template"] for each in found} if isinstance(found, list) else found
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise TokenmillError(f"Cannot read the chat template in {folder}: {error}. Download it again.") from None


def load_vocabulary(folder: Path) -> tuple[Reference, dict[str, str]] | None:
    """Load a vocabulary and its merges as GPT-2's are loaded. Return None if the folder has more to go by."""
    if has_config(folder) or (folder / "tokenizer.json").is_file():
        return None
    vocabularies, merges = _named(folder, "*vocab.json", "encoder.json"), _named(folder, "*merges.txt", "vocab.bpe")
    if len(vocabularies) == len(merges) == 1:
        return _load_like_gpt2(vocabularies[0], merges[0])
    if word_lists := _named(folder, "*vocab.txt"):
        raise lone_word_list(word_lists[0])
    raise TokenmillError(
        f"{folder} holds no tokenizer. Give -t a folder with a tokenizer.json, a tokenizer.model, a qwen.tiktoken or "
        "a tekken.json, or with one vocab.json and one merges.txt."
    )


def lone_word_list(path: Path) -> TokenmillError:
    """Return the error for BERT's vocabulary without its settings."""
    if has_config(path.parent) and path.name == "vocab.txt":
        return TokenmillError(f"{path} is one of a model's several files. Give -t their folder.")
    return TokenmillError(
        f"{path} does not say whether text is put in lower case. Keep it as vocab.txt in a folder, add a "
        'tokenizer_config.json with {"tokenizer_class": "BertTokenizer", "do_lower_case": true}, or false for a '
        "cased model, and give -t that folder."
    )


def _load_like_gpt2(vocabulary_file: Path, merges_file: Path) -> tuple[Reference, dict[str, str]]:
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    try:
        vocabulary, merges = models.BPE.read_file(str(vocabulary_file), str(merges_file))
        backend = Tokenizer(models.BPE(vocabulary, merges))
    except Exception as error:  # `tokenizers` raises the base class
        raise TokenmillError(
            f"Cannot read {vocabulary_file} with {merges_file.name}: {error}. Give -t a folder with a matching pair."
        ) from None
    backend.pre_tokenizer = split = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoder = decoders.ByteLevel()
    merged = set(map("".join, merges))
    words = (decoder.decode([token]) for token in merged)
    cut_count = sum(len(split.pre_tokenize_str(word)) > 1 for word in words if "\ufffd" not in word)
    if cut_count > _MAX_SHARE_OF_CUT_TOKENS * len(merged) or not vocabulary.keys() >= set("aĠĊä¸"):
        raise TokenmillError(
            f"{vocabulary_file} is not for text that is split into words and bytes as GPT-2 splits it, and it does "
            "not say how else. Add the model's tokenizer.json or tokenizer_config.json to the folder."
        )
    unmerged = sorted(vocabulary.keys() - merged, key=vocabulary.__getitem__)
    backend.add_special_tokens([token for token in unmerged if re.fullmatch(r"<.+>|\[.+\]", token)])
    roles = dict.fromkeys(["bos", "eos", "unk"], _END_OF_TEXT) if _END_OF_TEXT in vocabulary else {}
    return TokenizersReference(serialize(backend)), roles


def _named(folder: Path, *patterns: str) -> list[Path]:
    """Return the files that match, without the hidden ones that macOS leaves beside them."""
    found = {file for pattern in patterns for file in folder.glob(pattern)}
    return sorted(file for file in found if file.is_file() and not file.name.startswith("."))


def _start_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(1024)
