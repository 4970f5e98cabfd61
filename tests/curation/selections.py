"""What the tests of `select` share."""

import json
import random

import tokenmill
from tokenmill.corpora import PromptReader

VOCABULARY = [
    first + second + third for first in "bdfgklmp" for second in ["ar", "el", "in", "ol", "un"] for third in "adeiost"
]


class Answers(PromptReader):
    """A sample for each answer. The prompt's ids and the answers' are given as they are."""

    def process_line(self, data, tokenizer, tokenize):
        return [data["prompt"]] * len(data["answers"]), data["answers"], data["set"]


def removed(store):
    files = sorted(store.path.rglob("removed.jsonl"))
    return [json.loads(line) for file in files for line in file.read_bytes().splitlines()]


def removed_rows(store):
    return [line["row"] for line in removed(store)]


def words(count, seed):
    return random.Random(seed).choices(VOCABULARY, k=count)


def prose(count, seed):
    return " ".join(words(count, seed))


def everything(store):
    return [(store[index], store.origin(index), store.id(index)) for index in range(len(store))]


def random_rows(seed, count=150):
    draw = random.Random(seed)

    def ids(most):
        return draw.choices([1, 2, 3], k=draw.randint(0, most))

    return [
        {
            "id": f"{seed}-{n}",
            "set": draw.choice("abc"),
            "prompt": ids(1),
            "answers": [[7, *ids(3)] for _ in range(n % 4)],
        }
        for n in range(count)
    ]


def assert_adds_up(store):
    statistics, samples = store.statistics, everything(store)
    files = store.manifest["inputs"]
    for rows in [statistics["rows"], *statistics["rows_by_source"].values(), *(file["rows"] for file in files)]:
        assert rows["read"] == rows["kept"] + sum(rows["dropped"].values()) + sum(rows["bad"].values())
    assert statistics["rows"]["kept"] == len({origin[1:3] for _, origin, _ in samples})
    assert [file["samples"] for file in files] == [sum(o.file == file["path"] for _, o, _ in samples) for file in files]
    assert statistics["sources"].keys() == {origin.source for _, origin, _ in samples}
    for source, counts in statistics["sources"].items():
        masks = [sample["loss_masks"] for sample, origin, _ in samples if origin.source == source]
        assert [counts[name] for name in ("samples", "tokens", "trained_tokens")] == [
            *(len(masks), sum(map(len, masks)), sum(map(sum, masks)))
        ]
    tokenmill.verify(store.path)
