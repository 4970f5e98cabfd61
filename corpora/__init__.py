"""What a row means: the classes that users subclass, and the built-in corpora."""

from tokenmill.core.errors import BadRow
from tokenmill.corpora.base import DataReader, DocumentReader, MaskReader, PromptReader
from tokenmill.corpora.named import (
    BertBaseData,
    BertData,
    BertLargeData,
    CCNews,
    KeyReader,
    OpenWebText,
    Pile,
    Stories,
    TestDataset,
    WuDaoCorpus,
    baike,
    wikipedia,
    zhidao,
    zhihu,
)
from tokenmill.corpora.punctuation import punctuation_standardization
from tokenmill.corpora.registry import NAMED_CORPORA

__all__ = ["BadRow", "DataReader", "DocumentReader", "KeyReader", "MaskReader", "PromptReader"]
# The names that GLM has.
__all__ += ["BertBaseData", "BertData", "BertLargeData", "CCNews", "OpenWebText", "Pile", "Stories", "TestDataset"]
__all__ += ["NAMED_CORPORA", "WuDaoCorpus", "baike", "punctuation_standardization", "wikipedia", "zhidao", "zhihu"]
