import pickle
import random

import numpy as np
import pytest
from helpers import BOS, EOT, Prompts, Runs, random_texts, write_jsonl

import tokenmill
from tokenmill.training import export_files


@pytest.fixture(scope="session")
def stores(tmp_path_factory, gpt2):
    """Samples of 0 to 40 ids, some with marks already, by prompts and by runs."""
    draw, folder = random.Random(0), tmp_path_factory.mktemp("stores")

    def ids():
        return draw.choices([BOS, EOT, *range(10, 16)], k=draw.choice([0, 1, 2, 5, 9, 20]))

    def runs(length):
        return np.diff([0, *sorted(draw.choices(range(length + 1), k=draw.randrange(5))), length]).tolist()

    texts = [ids() + ids() for _ in range(60)]
    sources = {
        Prompts: [{"prompt": ids(), "text": ids()} for _ in range(60)],
        Runs: [{"text": text, "mask": runs(len(text))} for text in texts],
    }
    return [
        tokenmill.build(write_jsonl(folder / "rows.jsonl", data), folder / corpus.__name__, gpt2, corpus, quiet=True)
        for corpus, data in sources.items()
    ]


@pytest.fixture(scope="session")
def two_sources(tmp_path_factory, gpt2):
    folder = tmp_path_factory.mktemp("two")
    texts = {"a": random_texts(1500, seed=1), "b": random_texts(300, seed=2)}
    data = {name: [{"text": f"{name} {text}", "from": name} for text in own] for name, own in texts.items()}
    data["both"] = [*data["a"], *data["b"]]
    return {
        name: tokenmill.build(
            write_jsonl(folder / name, own), folder / f"{name}.lazy", gpt2, source_key="from", quiet=True
        )
        for name, own in data.items()
    }


@pytest.fixture
def small_steps(monkeypatch):
    monkeypatch.setattr(export_files, "TOKENS_PER_STEP", 200)
    monkeypatch.setattr(export_files, "MIN_BUCKET_TOKENS", 300)
    monkeypatch.setattr(export_files, "MIN_WRITE_TOKENS", 1)


@pytest.fixture
def export(tmp_path):
    """Exports to a pickle, and gives its rows and the account."""

    def export(stores, **flags):
        report = tokenmill.export(stores, tmp_path / "out.pkl", "pickle", quiet=True, **flags)
        results = {
            account["split"]: pickle.loads((tmp_path / f"out_{account['split']}.pkl").read_bytes())
            for account in report["splits"]
            if account["split"]
        }
        return results or pickle.loads((tmp_path / "out.pkl").read_bytes()), report["splits"][0]

    return export
