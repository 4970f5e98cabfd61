from tokenmill.corpora import NAMED_CORPORA


class Mine(NAMED_CORPORA["text"]):
    pass
