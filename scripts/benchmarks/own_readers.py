"""The `text` corpus, in the ways that a user would write it."""

from tokenmill.corpora import DocumentReader, PromptReader


class Lines(PromptReader):
    reserve_punct = True

    def process_line(self, data, tokenizer, tokenize):
        return [self.process_sample("", tokenizer, tokenize)], [self.process_sample(data["text"], tokenizer, tokenize)]


class Documents(DocumentReader):
    def document(self, row):
        return row["text"], row["meta"]["pile_set_name"]


class Columns(Lines):
    COLUMNS = ["text"]
