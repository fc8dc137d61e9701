"""Prompt templates, in our own words, for LongBench (arXiv:2308.14508) and its v2 (arXiv:2412.15204)."""

import re
from collections.abc import Mapping
from typing import NamedTuple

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

    @property
    def raw(self) -> bool:
        return self.template in (FEW_SHOT, CODE)


TASKS = {
    "narrativeqa": Task(QUESTION, 128),
    "qasper": Task(QUESTION, 128),
    "multifieldqa_en": Task(QUESTION, 64),
    "multifieldqa_zh": Task(CHINESE_QUESTION, 64),
    "hotpotqa": Task(QUESTION, 32),
    "2wikimqa": Task(QUESTION, 32),
    "musique": Task(QUESTION, 32),
    "dureader": Task(CHINESE_QUESTION, 128),
    "gov_report": Task(SUMMARY, 512),
    "qmsum": Task("Read this meeting.\n\n{context}\n\nRequest: {input}\nAnswer:", 512),
    "multi_news": Task(SUMMARY, 512),
    "vcsum": Task(CHINESE_SUMMARY, 512),
    "trec": Task(FEW_SHOT, 64),
    "lsht": Task(FEW_SHOT, 64),
    "triviaqa": Task(FEW_SHOT, 32),
    "samsum": Task(FEW_SHOT, 128),
    "passage_retrieval_en": Task(PASSAGE, 32),
    "passage_retrieval_zh": Task(PASSAGE, 32),
    "passage_count": Task(COUNT, 32),
    "lcc": Task(CODE, 64),
    "repobench-p": Task(CODE, 64),
}


def fill(template: str, fields: Mapping[str, str]) -> str:
    """Fills a template's blanks in one pass, so that braces in a row's own text stay as they are."""
    return re.sub(r"\{(\w+)\}", lambda blank: fields.get(blank[1], blank[0]), template)
