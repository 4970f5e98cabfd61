import pytest
from helpers import SMOL

import tokenmill
from tokenmill.corpora.chat import masking


@pytest.fixture(scope="session")
def smol(own_cache):
    return tokenmill.load_tokenizer(SMOL)


@pytest.fixture
def live(auto_tokenizer):
    return auto_tokenizer(SMOL)


@pytest.fixture
def chat(build, smol, monkeypatch):
    """Builds conversations. One tokenizer serves for every family's template, though it lacks their markers."""
    monkeypatch.setattr(masking, "_unknown_markers", lambda *_: [])

    def chat(rows, **settings):
        return build(rows, **{"corpus": "chat", "tokenizer": smol, **settings})

    return chat
