"""Records: the base readers, the built-in corpora, and the formats that their rows come in."""

from tokenmill.corpora.base import DataReader, PromptReader, punctuation_standardization
from tokenmill.corpora.named.chinese import WuDaoCorpus, baike, zhidao, zhihu
from tokenmill.corpora.named.documents import BertBaseData, BertData, BertLargeData, Stories, TestDataset, wikipedia
from tokenmill.corpora.named.keys import KeyReader
from tokenmill.corpora.named.web import CCNews, OpenWebText, Pile
from tokenmill.corpora.registry import NAMED_CORPORA

__all__ = [
    "NAMED_CORPORA",
    "BertBaseData",
    "BertData",
    "BertLargeData",
    "CCNews",
    "DataReader",
    "KeyReader",
    "OpenWebText",
    "Pile",
    "PromptReader",
    "Stories",
    "TestDataset",
    "WuDaoCorpus",
    "baike",
    "punctuation_standardization",
    "wikipedia",
    "zhidao",
    "zhihu",
]
