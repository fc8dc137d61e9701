"""Which metric scores each of LongBench's tasks, and how its results are grouped."""

from specjax.evaluation import longbench_metrics as metrics
from specjax.evaluation.scoring import Scorer

EVEN = "_e"  # ends the name of a task in LongBench-E, whose rows are spread evenly over lengths
EVEN_GROUP = "LongBench-E"
CLASSIFYING = ("trec", "lsht")  # Their metric needs the row's classes.
SCORERS: dict[str, Scorer] = {
    "narrativeqa": metrics.word_f1,
    "qasper": metrics.word_f1,
    "multifieldqa_en": metrics.word_f1,
    "multifieldqa_zh": metrics.chinese_f1,
    "hotpotqa": metrics.word_f1,
    "2wikimqa": metrics.word_f1,
    "musique": metrics.word_f1,
    "dureader": metrics.chinese_rouge_l,
    "gov_report": metrics.rouge_l,
    "qmsum": metrics.rouge_l,
    "multi_news": metrics.rouge_l,
    "vcsum": metrics.chinese_rouge_l,
    "triviaqa": metrics.first_line(metrics.word_f1),
    "samsum": metrics.first_line(metrics.rouge_l),
    "passage_retrieval_en": metrics.number_share,
    "passage_retrieval_zh": metrics.number_share,
    "passage_count": metrics.number_share,
    "lcc": metrics.code_similarity,
    "repobench-p": metrics.code_similarity,
}


def groups(task: str, length: object) -> tuple[str, ...]:
    """Returns the groups in which a row is scored.

    LongBench-E shares no group with LongBench, and also splits each task by its rows' length in words.
    """
    sizes = []
    if isinstance(length, int | float):
        sizes = ["0-4k" if length < 4000 else "4-8k" if length < 8000 else "8k+"]
    if not task.endswith(EVEN):
        return task, *sizes
    return EVEN_GROUP, task, *(f"{name} {size}" for name in (EVEN_GROUP, task) for size in sizes)
