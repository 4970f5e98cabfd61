from tokenmill.corpora import PromptReader


class Recipes(PromptReader):
    reserve_punct = True  # or curly quotes become ASCII, as in GLM

    def process_line(self, data, tokenizer, tokenize):
        methods = [method for method in data["methods"] if method.strip()]
        if not methods:
            return self.drop("no_method")
        prompt = self.process_sample(f"How do I make {data['dish']}?", tokenizer, tokenize)
        return [prompt] * len(methods), [self.process_sample(method, tokenizer, tokenize) for method in methods]
