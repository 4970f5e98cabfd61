"""The names of the files and folders in a store."""

import re
from urllib.parse import quote

from tokenmill.core.samples import EXTRA_NAMES, FIELD_NAMES

MANIFEST = "manifest.json"
# A folder for the checkpoints. It is made first and removed last, so that a store is known to be ours throughout.
UNFINISHED = "UNFINISHED"
CHECKPOINT, IDENTITY, JOURNAL, HEARTBEAT = "checkpoint.json", "recipe.json", "files.jsonl", "heartbeat.json"
CHECKPOINT_FILES = (CHECKPOINT, IDENTITY, JOURNAL, HEARTBEAT)
PARTS, SLURM = "parts", "slurm"
TOKENIZER_FOLDER = "tokenizer"
ROLES_FILE, TOKENIZER_CONFIG = "tokenmill_roles.json", "tokenizer_config.json"
REJECTS = "rejects.jsonl"
REMOVED, UNMATCHED_IDS = "removed.jsonl", "unmatched_ids.txt"

COLUMN_FILE = re.compile(r"column\..+\.(cells|strings|strings\.offsets)")

# In the order of removal: what makes a store look finished goes first.
STORE_FILES = [
    MANIFEST,
    *(name + suffix for suffix in (".len.pkl", ".offsets", "") for name in FIELD_NAMES),
    *(name + suffix for suffix in (".offsets", "") for name in EXTRA_NAMES),
    *("lengths", "origins", REJECTS, REMOVED, UNMATCHED_IDS),
    *(f"{TOKENIZER_FOLDER}/{name}" for name in ("tokenizer.json", "tokenizer.model", ROLES_FILE, TOKENIZER_CONFIG)),
]


def column_files(key: str) -> list[str]:
    return [f"column.{quote(key, safe='')}.{suffix}" for suffix in ("cells", "strings", "strings.offsets")]


def holds_samples(name: str) -> bool:
    return not name.startswith((TOKENIZER_FOLDER, REJECTS, REMOVED, UNMATCHED_IDS))
