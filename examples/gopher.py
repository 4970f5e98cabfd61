from datatrove.data import Document
from datatrove.pipeline.filters import GopherQualityFilter, GopherRepetitionFilter

from tokenmill.corpora import DocumentReader


class Gopher(DocumentReader):
    filters = [GopherRepetitionFilter(), GopherQualityFilter()]

    def document(self, row):
        for each in self.filters:
            verdict = each.filter(Document(row["text"], id=""))  # True, or False and a reason
            if verdict is not True:
                return self.drop(verdict[1])
        return row["text"]
