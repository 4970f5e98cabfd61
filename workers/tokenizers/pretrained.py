"""Finds the tokenizer of a Hub name or a model's folder. `AutoTokenizer` is asked once: its import takes seconds.

The maker's file decides the ids, since transformers 5 rebuilds a tokenizer from the class that its configuration names,
which is not always the right one. transformers gives the roles, the chat template and the tokens that are added.
"""

import json
import os
import re
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

from tokenmill.core.errors import TokenmillError
from tokenmill.workers.tokenizers.cache_entry import CacheEntry
from tokenmill.workers.tokenizers.guard import agree_on, probe_texts
from tokenmill.workers.tokenizers.makers import is_ranks_file, load_tekken
from tokenmill.workers.tokenizers.references import Reference, TokenizersReference, TransformersReference, serialize

_CONFIG_FILES = ("tokenizer_config.json", "config.json", "added_tokens.json")
_MAX_FILE_BYTES = 64 << 20  # anything larger in a model's folder is weights
_END_OF_TEXT = "<|endoftext|>"
# Of the tokens that GPT-2's own pattern led to, next to none is cut by it. Of Qwen's, a sixth are.
_MAX_SHARE_OF_CUT_TOKENS = 0.01

# A reference, the strings of its special tokens by role, and its chat template.
Model = tuple[Reference, dict[str, str], str | dict[str, str] | None]

_FIRST_SENTENCES = re.compile(r".{,500}(?:[.!?](?= )|$)|.*")  # an error may go on to list every known model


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


def load_pretrained(name: str) -> Model:
    entry = _cache_entry(name)
    if entry and (cached := entry.read()):
        return TokenizersReference(cached["definition"]), cached["roles"], cached["chat_template"]

    live = _auto_tokenizer(name)
    roles = {
        key.removesuffix("_token"): str(token)
        for key, token in live.special_tokens_map.items()
        if token and key.endswith("_token")
    }
    own = _makers_file(name, "tekken.json") or _makers_file(name, "tokenizer.json")
    reference = _from_file(own, live) if own else _reference_for(live)
    entry = _cache_entry(name)  # the download may have added files
    if entry and isinstance(reference, TokenizersReference):
        entry.write(
            {"definition": reference.files["tokenizer.json"], "roles": roles, "chat_template": live.chat_template}
        )
    return reference, roles, live.chat_template


def _cache_entry(name: str) -> CacheEntry | None:
    """Return the entry for a model's files as they are on this machine, so that a known name needs no network."""
    folder = Path(name) if os.path.isdir(name) else _downloaded_snapshot(name)
    if folder is None:
        return None
    entries = sorted([*folder.iterdir(), *folder.glob("additional_chat_templates/*")])
    files = [file for file in entries if file.is_file() and file.stat().st_size <= _MAX_FILE_BYTES]
    return CacheEntry((os.fsencode(file.name) + file.read_bytes() for file in files), ["transformers", "tokenizers"])


def _downloaded_snapshot(name: str) -> Path | None:
    """Find a model by the documented layout of the Hub's cache. The Hub's own look-up takes 0.3 s to import."""
    from huggingface_hub.constants import HF_HUB_CACHE

    repository = Path(HF_HUB_CACHE, "--".join(["models", *name.split("/")]))
    with suppress(OSError):
        return (repository / "snapshots" / (repository / "refs" / "main").read_text().strip()).resolve(strict=True)
    return None


def _makers_file(name: str, file: str) -> Path | None:
    if os.path.isdir(name):
        return Path(name, file) if Path(name, file).is_file() else None
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    with suppress(EntryNotFoundError):
        return Path(hf_hub_download(name, file))
    return None


def _from_file(path: Path, live: Any) -> Reference:
    """Return the maker's file with the tokens that the configuration adds, and its start token."""
    from tokenizers import Tokenizer

    definition, is_tekken = path.read_text(encoding="utf-8"), path.name == "tekken.json"
    if is_tekken:
        definition = load_tekken(path, definition.encode())[0].definition
        for token_id, token in live.added_tokens_decoder.items():  # a fine-tune names the spare ones
            definition = definition.replace(f'"<SPECIAL_{token_id}>"', json.dumps(token.content, ensure_ascii=False), 2)
    try:
        backend = Tokenizer.from_str(definition)
    except Exception as error:  # `tokenizers` raises the base class
        raise TokenmillError(f"{path} is not a tokenizer.json: {error}. Download it again.") from None
    known = {token.content: token for token in backend.get_added_tokens_decoder().values()}
    added = [
        token
        for token_id, token in sorted(live.added_tokens_decoder.items())
        if token.content not in known or token.special > known[token.content].special
        if backend.id_to_token(token_id) in (None, token.content)
    ]
    if is_tekken and not added:
        return TokenizersReference(definition.encode())
    backend.add_tokens(added)
    if getattr(live, "is_fast", False):
        backend.post_processor = live.backend_tokenizer.post_processor
    return TokenizersReference(serialize(backend))


def _reference_for(live: Any) -> Reference:
    """Return the backend of a live tokenizer if that alone gives its ids, and otherwise the live one."""
    reference = TransformersReference(live)
    if not getattr(live, "is_fast", False):
        return reference
    saved = TokenizersReference(serialize(live.backend_tokenizer))
    # Added tokens are compared as parsed only: as text, a Unigram model differs on purpose.
    agrees_on_text = agree_on(probe_texts([]), saved, reference, parse_special=False)
    if agrees_on_text and agree_on(probe_texts(saved.added_tokens), saved, reference, parse_special=True):
        return saved
    reference.files = saved.files
    return reference


def _auto_tokenizer(name: str) -> Any:
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # "PyTorch was not found" is no news here
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    try:
        # transformers 4 refuses a folder that names no class, and mistral-common's class gives no template.
        is_plain = (os.path.isdir(name) and not has_config(Path(name))) or _makers_file(name, "tekken.json")
        loader: Any = PreTrainedTokenizerFast if is_plain else AutoTokenizer
        tokenizer = loader.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # it raises a dozen types
        reason = _FIRST_SENTENCES.findall(" ".join(str(error).split()))[0]
        raise TokenmillError(
            f"Cannot load the tokenizer {name!r}: {reason}\n"
            "Give -t a Hub name, a model's folder, or a file such as tokenizer.json or tokenizer.model."
            + _protobuf_cure()
        ) from None
    # Given only a config.json, transformers makes a tokenizer that knows nothing but its special tokens.
    if len(tokenizer) <= len(set(tokenizer.all_special_ids)) + 1:
        raise TokenmillError(f"{name} holds no vocabulary. Give -t a model that has its tokenizer's files.")
    return tokenizer


def _protobuf_cure() -> str:
    try:
        import_module("sentencepiece.sentencepiece_model_pb2")  # as transformers does to convert such a model
    except Exception:  # protobuf's VersionError, which its older releases lack
        return " For a SentencePiece model, transformers also needs a newer protobuf, or sentencepiece==0.2.2."
    return ""
