"""A copy of a loaded tokenizer that loads on a machine with no network, and there needs no transformers."""

import json
from pathlib import Path

from xxhash import xxh3_64_hexdigest

from tokenmill.core.options import JsonObject
from tokenmill.workers.tokenizers.references import TransformersReference
from tokenmill.workers.tokenizers.tokenizer import Tokenizer
from tokenmill.writers.disk.files import sync_file
from tokenmill.writers.disk.publishing import Publisher
from tokenmill.writers.store.folder import ROLES_FILE

_ORIGIN_FILE = "tokenmill_origin.json"


def bundle_path(tokenizer: Tokenizer, home: Path) -> Path:
    """Return the path to give `load_tokenizer`. It holds a hash, so that no bundle changes under a running task."""
    contents = json.dumps([tokenizer.reference.fingerprint, tokenizer.roles, _origin(tokenizer)])
    folder = home / f"tokenizer-{xxh3_64_hexdigest(contents.encode())}"
    return folder if isinstance(tokenizer.reference, TransformersReference) else folder / min(tokenizer.reference.files)


def save_bundle(tokenizer: Tokenizer, home: Path) -> None:
    folder = home / bundle_path(tokenizer, home).relative_to(home).parts[0]
    Publisher(folder).settle()
    if (folder / _ORIGIN_FILE).exists():
        return
    publisher = Publisher(folder)
    with publisher.claimed(), publisher.staging() as stage:
        if isinstance(tokenizer.reference, TransformersReference):
            tokenizer.reference.save(stage)
        else:
            for name, contents in {
                **tokenizer.reference.files,
                ROLES_FILE: json.dumps(tokenizer.roles).encode(),
            }.items():
                (stage / name).write_bytes(contents)
        (stage / _ORIGIN_FILE).write_text(json.dumps(_origin(tokenizer)))
        files = [path for path in stage.rglob("*") if path.is_file()]
        for path in files:
            sync_file(path)
        publisher.publish([str(path.relative_to(stage)) for path in files], old=())


def read_origin(path: Path) -> JsonObject:
    """Return the `name` and `chat_template` of the tokenizer that a bundle copies, or nothing for another path."""
    file = (path if path.is_dir() else path.parent) / _ORIGIN_FILE
    return json.loads(file.read_bytes()) if path.exists() and file.exists() else {}


def _origin(tokenizer: Tokenizer) -> JsonObject:
    return {"name": tokenizer.name, "chat_template": tokenizer.chat_template}
