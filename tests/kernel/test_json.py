"""The JSON scanner against Python's parsers, and builds from columns against builds from parsed rows."""

import json
import random

import jiter
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import tokenmill
from tokenmill.workers import kernel
from tokenmill.workers.outcomes import lookup
from tokenmill.workers.worker import Worker

KEYS = ["text", "id", "meta", "n", "é", ""]
OTHER_KEYS = ["id", "meta.n", "meta", "text", "é"]
CHARACTERS = [*'ab "\\/\n\t\r\b\f\0\x1f\x7f', *"é\u07ff\u0800中\ud7ff\ue000\uffff🙂\U0010ffff", "plain words " * 5]
NUMBERS = [0, -1, 7, 10**30, 0.5, -0.0, 1e-7, 1.5e300]
DAMAGE = [
    *(bytes([byte]) for byte in b'"\\{}[],: \t\r\0-+.0eEuN\x80\xbf\xc0\xc2\xe0\xed\xf0\xf4\xf5\xff'),
    *[b"", b"\\u", b"\\ud83d", b"\\udE00", b"\\u00g0", b"\\u0074", b"NaN", b"\xef\xbb\xbf", b'"text":1,', b'"n":2,'],
    *[
        b"\xed\xa0\x80",
        b"\xe0\x9f\xbf",
        b"\xf0\x8f\xbf\xbf",
        b"\xf4\x90\x80\x80",
        b"\xc1\xbf",
        b"1" * 5000,
        b"e99999999999999999999",
    ],
]


def random_string(draw):
    return "".join(draw.choices(CHARACTERS, k=draw.randint(0, 8)))


def random_value(draw, depth=0):
    kinds = [
        lambda: random_string(draw),
        lambda: draw.choice([*NUMBERS, True, False, None]),
        lambda: [random_value(draw, depth + 1) for _ in range(draw.randint(0, 3))],
        lambda: {key: random_value(draw, depth + 1) for key in draw.sample(KEYS, draw.randint(0, 3))},
    ]
    return draw.choice(kinds[: 4 if depth < 3 else 2])()


def random_line(draw):
    row = {key: random_value(draw) for key in draw.sample(KEYS, draw.randint(0, 5))}
    row["text"] = random_string(draw) + "."
    separators = draw.choice([(",", ":"), (", ", ": "), (" ,\t", "\t: ")])
    return json.dumps(row, ensure_ascii=draw.random() < 0.5, separators=separators).encode()


def damaged(line, draw):
    at = draw.randrange(len(line))
    return line[:at] + draw.choice(DAMAGE) + line[at + draw.randint(0, 2) :]


def sure_rows(lines, ending=b""):
    """Check each row of which the scanner is sure, and return how many those are."""
    scan = kernel.scan_json_lines(b"\n".join(lines) + ending, "text", OTHER_KEYS)
    assert len(scan.texts.lengths) == len(lines)
    for number, text in enumerate(scan.texts.items()):
        if len(text):
            row = json.loads(lines[number].decode())
            assert row == jiter.from_json(lines[number]) and bytes(text) == row["text"].encode()
            assert repr([scan.values[key][number] for key in OTHER_KEYS]) == repr([lookup(row, k) for k in OTHER_KEYS])
            assert row.keys() <= set(scan.keys)
    return int((scan.texts.lengths > 0).sum())


@pytest.mark.usefixtures("each_cpu")
class TestScanner:
    def test_it_is_sure_of_ordinary_rows(self):
        draw = random.Random(0)
        assert sure_rows([random_line(draw) + draw.choice([b"", b"\r", b" "]) for _ in range(2000)], b"\n") == 2000

    @pytest.mark.parametrize("rounds", [400, pytest.param(4000, marks=pytest.mark.heavy)])
    def test_damaged_rows(self, rounds):
        draw = random.Random(rounds)
        sure = sum(sure_rows([damaged(random_line(draw), draw) for _ in range(20)], b"\n") for _ in range(rounds))
        assert 0.1 < sure / rounds / 20 < 0.9

    @pytest.mark.parametrize("count", [30, pytest.param(300, marks=pytest.mark.heavy)])
    def test_rows_that_are_cut_anywhere(self, count):
        draw = random.Random(count)
        for line in (random_line(draw) for _ in range(count)):
            for cut in range(1, len(line)):
                assert sure_rows([line, line[:cut]]) == sure_rows([line[:cut], line]) == 1
                sure_rows([line[:cut], line[cut:]])

    def test_each_escape_at_each_place_in_a_window(self):
        texts = ["x" * before + each + "x" * after for each in CHARACTERS for before in range(130) for after in (0, 64)]
        for line in (json.dumps({"text": text}, ensure_ascii=form).encode() for text in texts for form in (0, 1)):
            assert sure_rows([line]) == 1

    def test_every_code_point(self):
        text = "".join(map(chr, [*range(0xD800), *range(0xE000, 0x110000)]))
        assert sure_rows([json.dumps({"text": text}, ensure_ascii=form).encode() for form in (0, 1)]) == 2

    def test_what_is_past_its_limits_is_left_to_the_parser(self):
        deep = b'{"text": "a", "n": ' + b"[" * 100_000 + b"]" * 100_000 + b"}"
        wide = json.dumps({"text": "a", **dict.fromkeys(map(str, range(70)))}).encode()
        assert sure_rows([deep, wide, b'{"text": "a"}']) == 1


SETTINGS = [
    {},
    {"where": ["n >= 1"], "id_key": "id"},
    {"source_key": "meta.name", "where": ['meta.name != "b"', 'text != "two"']},
    {"text_key": "meta.name", "source_key": "n", "tokenize": False},
    {"text_key": "id", "where": ["absent == 1"]},
]


@pytest.fixture
def same_both_ways(build, monkeypatch, small_pieces):
    """Builds from columns, and from parsed rows alone, and compares all that the stores hold or the errors."""

    def outcome(source, settings):
        try:
            store = build(source, **settings)
        except tokenmill.TokenmillError as error:
            return str(error)
        files = {file.name: file.read_bytes() for file in store.path.iterdir() if file.is_file()}
        del files["manifest.json"]
        return files, store.statistics, store.manifest["inputs"]

    def compare(source, settings):
        from_columns = outcome(source, settings)
        with monkeypatch.context() as patch:
            patch.setattr(Worker, "_scan", lambda *_: None)
            assert from_columns == outcome(source, settings)

    return compare


def ordinary_rows(draw, count):
    return [
        {
            "text": draw.choice(["one", "two", "é <|endoftext|>"] * 5 + ["", None]),
            "id": draw.choice([f"row {number}"] * 20 + ["", None]),
            "n": draw.choice([0, 1, 2, None]),
            "meta": draw.choice([{"name": name} for name in ("a", "b", "", None)] + [None]),
        }
        for number in range(count)
    ]


@pytest.mark.parametrize("max_bad_rows", [0, 10_000])
@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_jsonl_gives_the_same_store(settings, max_bad_rows, same_both_ways, tmp_path):
    draw = random.Random(1)
    odd = [b"", b"[1]", b'{"text": "a", "meta.name": "c", "id": 0, "n": true}', b'{"text": "a"}\r{"text": "b"}']
    lines = [json.dumps(row).encode() for row in ordinary_rows(draw, 1500)]
    for number in draw.sample(range(100, len(lines)), 150):
        lines[number] = draw.choice([random_line(draw), damaged(lines[number], draw), draw.choice(odd)])
    (tmp_path / "in.jsonl").write_bytes(b"\n".join(lines))
    same_both_ways(tmp_path / "in.jsonl", settings | {"max_bad_rows": max_bad_rows})


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_parquet_gives_the_same_store(settings, same_both_ways, tmp_path):
    table = pa.Table.from_pylist(ordinary_rows(random.Random(2), 1500))
    texts = [
        b"\xff" if number == 700 else text and text.encode() for number, text in enumerate(table["text"].to_pylist())
    ]
    (folder := tmp_path / "in/kind=a").mkdir(parents=True)
    pq.write_table(
        table.set_column(0, "text", pa.array(texts, pa.binary()).view(pa.string())), folder / "0.parquet", 400
    )
    same_both_ways(folder.parent, settings | {"max_bad_rows": 10_000})
