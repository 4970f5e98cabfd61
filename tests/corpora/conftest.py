import pytest
from helpers import SMOL

import tokenmill


@pytest.fixture(scope="session")
def smol(own_cache):
    return tokenmill.load_tokenizer(SMOL)


@pytest.fixture
def live(auto_tokenizer):
    return auto_tokenizer(SMOL)


@pytest.fixture
def chat(build, smol):
    def chat(rows, **settings):
        return build(rows, **{"corpus": "chat", "tokenizer": smol, **settings})

    return chat
