"""P3, the prompted tasks that T0 was trained on."""

from functools import lru_cache

from tokenmill.corpora.base import Prompted, PromptReader
from tokenmill.corpora.state import state_of, traits
from tokenmill.workers.inputs.formats.row_format import Row
from tokenmill.workers.keys import optional_text, required_text

TASKS = """
    adversarial_qa ag_news ai2_arc_ARC_Challenge ai2_arc_ARC_Easy amazon_polarity anli app_reviews cnn_dailymail_3.0.0
    common_gen cos_e_v1.11 cosmos_qa dbpedia_14 dream duorc_ParaphraseRC duorc_SelfRC gigaword glue_mrpc glue_qqp
    hellaswag imdb kilt_tasks_hotpotqa multi_news openbookqa_main paws_labeled_final piqa qasc quail quarel quartz
    quoref race_high race_middle ropes rotten_tomatoes samsum sciq social_i_qa squad_v2 super_glue_boolq super_glue_cb
    super_glue_copa super_glue_multirc super_glue_record super_glue_rte super_glue_wic super_glue_wsc trec trivia_qa
    web_questions wiki_bio wiki_hop wiki_qa winogrande_winogrande wiqa xsum yelp_review_full
""".split()  # noqa: SIM905


@lru_cache(maxsize=4096)
def task_of(file_name: str) -> str | None:
    return max(filter(file_name.startswith, TASKS), key=len, default=None)


@traits(optional_keys=("task_name_with_prompt",))
class P3(PromptReader):
    """`input`, untrained, and `output`. The source is the task."""

    reserve_punct = True
    COLUMNS = ("input", "output", "task_name_with_prompt")

    def process_line(self, data: Row, tokenizer: object, tokenize: bool) -> Prompted:
        prompt, text = required_text(data, "input"), required_text(data, "output")
        name = optional_text(data, "task_name_with_prompt") or state_of(self).context.file_name
        task = task_of(name) or "unknown"
        if not (prompt.strip() and text.strip()):
            return self.drop("empty", task)
        prompt, text = self.process_sample(prompt, tokenizer, tokenize), self.process_sample(text, tokenizer, tokenize)
        return [prompt], [text], task
