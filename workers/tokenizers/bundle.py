"""A copy of a loaded tokenizer that loads on a machine with no network, and there needs no transformers."""

import json
from pathlib import Path

from xxhash import xxh3_64_hexdigest

from tokenmill.core.settings import JsonObject
from tokenmill.workers.tokenizers.references import TransformersReference
from tokenmill.workers.tokenizers.tokenizer import Tokenizer
from tokenmill.writers.disk.files import PARTIAL_SUFFIX, sync_folder, sync_tree
from tokenmill.writers.store.folder import ROLES_FILE

_ORIGIN_FILE = "tokenmill_origin.json"


def bundle_path(tokenizer: Tokenizer, home: Path) -> Path:
    """Return the path to give `load_tokenizer`. It holds a hash, so that no bundle changes under a running task."""
    contents = json.dumps([tokenizer.reference.fingerprint, tokenizer.roles, _origin(tokenizer)])
    folder = home / f"tokenizer-{xxh3_64_hexdigest(contents.encode())}"
    return folder if isinstance(tokenizer.reference, TransformersReference) else folder / min(tokenizer.reference.files)


def save_bundle(tokenizer: Tokenizer, home: Path) -> None:
    path = bundle_path(tokenizer, home)
    if path.exists():
        return
    folder = home / path.relative_to(home).parts[0]
    partial = folder.with_suffix(PARTIAL_SUFFIX)
    partial.mkdir(exist_ok=True)
    if isinstance(tokenizer.reference, TransformersReference):
        tokenizer.reference.save(partial)
    else:
        for name, contents in {**tokenizer.reference.files, ROLES_FILE: json.dumps(tokenizer.roles).encode()}.items():
            (partial / name).write_bytes(contents)
    (partial / _ORIGIN_FILE).write_text(json.dumps(_origin(tokenizer)))
    sync_tree(partial)
    partial.rename(folder)
    sync_folder(home)


def read_origin(path: Path) -> JsonObject:
    """Return the `name` and `chat_template` of the tokenizer that a bundle copies, or nothing for another path."""
    file = (path if path.is_dir() else path.parent) / _ORIGIN_FILE
    return json.loads(file.read_bytes()) if path.exists() and file.exists() else {}


def _origin(tokenizer: Tokenizer) -> JsonObject:
    return {"name": tokenizer.name, "chat_template": tokenizer.chat_template}
