"""The `text` corpus, as a user would write it."""

from tokenmill.corpora import PromptReader


class Documents(PromptReader):
    reserve_punct = True

    def process_line(self, data, tokenizer, tokenize):
        return [self.process_sample("", tokenizer, tokenize)], [self.process_sample(data["text"], tokenizer, tokenize)]
