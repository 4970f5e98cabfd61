"""The example that scores a crawl and mixes it, and the one that borrows datatrove's filters."""

import gzip
import shutil
from collections import Counter

import fasttext
import numpy as np
import pytest
from helpers import ENGLISH, EOT, ROOT, documents, pages, predicted, run, tokens
from input_formats import warc

import tokenmill


def test_from_wet_files_to_a_weighted_mix(tmp_path, language_model, quality_model, auto_tokenizer):
    texts, recipe = pages(600), tmp_path / "crawl.toml"
    (tmp_path / "wet").mkdir()
    for n in range(2):
        records = [("conversion", text.encode()) for text in texts[n::2]]
        (tmp_path / f"wet/{n}.warc.wet.gz").write_bytes(gzip.compress(warc(("warcinfo", b"a: b"), *records)))
    for source, name in [
        (language_model, "lid.176.ftz"),
        (quality_model, "dclm.bin"),
        (ROOT / "examples/crawl.toml", ""),
    ]:
        shutil.copy(source, tmp_path / name)
    run("run", recipe)

    lid, quality, sizes = fasttext.load_model(language_model), fasttext.load_model(quality_model), Counter()
    ids = np.fromfile(tmp_path / "stores/crawl-mix.bin", np.uint16)
    for sample in np.split(ids, np.flatnonzero(ids == EOT)[:-1] + 1):
        text = auto_tokenizer("gpt2").decode(sample[:-1], clean_up_tokenization_spaces=False)
        assert text in texts and predicted(lid, text)["en"] >= 0.65 and predicted(quality, text)["hq"] >= 0.018
        sizes[predicted(quality, text)["hq"] >= 0.5] += len(sample)
    assert sizes.total() > 2000 and sizes[True] / sizes.total() == pytest.approx(0.7, abs=0.03)
    assert tokenmill.load(tmp_path / "stores/distinct.lazy").column("url")[0].startswith("https://example.org/")

    recipe.write_text(recipe.read_text().replace("0.018", "0.1"))
    said = run("run", recipe).stderr
    assert said.count("is up to date") == 2 and "crawl-mix is to be made again" in said


@pytest.mark.heavy
def test_a_reader_with_datatroves_filters(build, encode):
    good = (
        f"{ENGLISH} Each morning the miller opens the sluice, checks that the belts have not slipped, and weighs the "
        "sacks which farmers bring from the valley. By evening his coat is white with dust, so he walks home slowly."
    )
    store = build(documents([good, ENGLISH, "Buy now!\n" * 80]), corpus=f"{ROOT}/examples/gopher.py:Gopher")
    assert tokens(store) == [encode(good)]
    assert store.statistics["rows"]["dropped"] == {"dup_line_frac": 1, "gopher_short_doc": 1}
