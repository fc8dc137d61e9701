"""LongBench's tasks (arXiv:2308.14508, and arXiv:2412.15204 for v2). The prompts' wording is our own."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from specjax.evaluation import scoring

QUESTION = "Read this text.\n\n{context}\n\nAnswer from it, in few words.\nQuestion: {input}\nAnswer:"
SUMMARY = "Read this text.\n\n{context}\n\n{input}\nWrite a summary of about one page.\nSummary:"
FEW_SHOT = "Continue as in these examples.\n\n{context}\n{input}"
PASSAGE = "{context}\n\nWhich paragraph above does this describe? Give only its number.\n\n{input}\n\nParagraph"
COUNT = "{context}\n\nHow many different paragraphs are there above? Give only the number."
CODE = "{context}{input}"
CHINESE_QUESTION = "阅读下面的材料。\n\n{context}\n\n根据材料简要作答。\n问题: {input}\n答案:"
CHINESE_SUMMARY = "阅读下面的会议记录。\n\n{context}\n\n请概括会议的要点。\n概括:"
MULTIPLE_CHOICE = (
    "Read this text.\n\n{context}\n\n{question}\n"
    "(A) {choice_A}\n(B) {choice_B}\n(C) {choice_C}\n(D) {choice_D}\n\n"
    'Choose one letter, and begin with "The correct answer is".'
)
MULTIPLE_CHOICE_TOKENS = 128


class Task(NamedTuple):
    template: str
    max_tokens: int
    scorer: scoring.Scorer | None  # None classifies, which needs the row's classes

    @property
    def raw(self) -> bool:
        return self.template in (FEW_SHOT, CODE)


TASKS = {
    "narrativeqa": Task(QUESTION, 128, scoring.word_f1),
    "qasper": Task(QUESTION, 128, scoring.word_f1),
    "multifieldqa_en": Task(QUESTION, 64, scoring.word_f1),
    "multifieldqa_zh": Task(CHINESE_QUESTION, 64, scoring.chinese_f1),
    "hotpotqa": Task(QUESTION, 32, scoring.word_f1),
    "2wikimqa": Task(QUESTION, 32, scoring.word_f1),
    "musique": Task(QUESTION, 32, scoring.word_f1),
    "dureader": Task(CHINESE_QUESTION, 128, scoring.chinese_rouge_l),
    "gov_report": Task(SUMMARY, 512, scoring.rouge_l),
    "qmsum": Task("Read this meeting.\n\n{context}\n\nRequest: {input}\nAnswer:", 512, scoring.rouge_l),
    "multi_news": Task(SUMMARY, 512, scoring.rouge_l),
    "vcsum": Task(CHINESE_SUMMARY, 512, scoring.chinese_rouge_l),
    "trec": Task(FEW_SHOT, 64, None),
    "lsht": Task(FEW_SHOT, 64, None),
    "triviaqa": Task(FEW_SHOT, 32, scoring.first_line(scoring.word_f1)),
    "samsum": Task(FEW_SHOT, 128, scoring.first_line(scoring.rouge_l)),
    "passage_retrieval_en": Task(PASSAGE, 32, scoring.number_share),
    "passage_retrieval_zh": Task(PASSAGE, 32, scoring.number_share),
    "passage_count": Task(COUNT, 32, scoring.number_share),
    "lcc": Task(CODE, 64, scoring.code_similarity),
    "repobench-p": Task(CODE, 64, scoring.code_similarity),
}


def fill(template: str, fields: Mapping[str, str]) -> str:
    """In one pass, so that braces in a row's own text stay as they are."""
    return re.sub(r"\{(\w+)\}", lambda blank: fields.get(blank[1], blank[0]), template)


def length_group(words: int) -> str:
    """LongBench-E's."""
    return "0-4k" if words < 4000 else "4-8k" if words < 8000 else "8k+"
