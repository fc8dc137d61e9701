"""Each task's metric, as its authors define it. A scorer gives 0 to 1 for an output and one reference."""

import collections
import re
import string
import unicodedata
import warnings
from collections.abc import Callable, Sequence
from decimal import Decimal
from typing import TypeAlias

Scorer: TypeAlias = Callable[[str, str], float]

NUMBER = re.compile(r"-?\d[\d,]*(?:\.\d+)?")
NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


def overlap(output: Sequence[str], reference: Sequence[str]) -> float:
    """F1 over multisets."""
    shared = (collections.Counter(output) & collections.Counter(reference)).total()
    return 2 * shared / (len(output) + len(reference)) if shared else 0.0


def word_f1(output: str, reference: str) -> float:
    def words(text: str) -> list[str]:
        return re.sub(r"\b(a|an|the)\b", " ", text.lower().translate(NO_PUNCTUATION)).split()

    return overlap(words(output), words(reference))


def chinese_words(text: str) -> list[str]:
    with warnings.catch_warnings(action="ignore"):
        import jieba

    jieba.setLogLevel("ERROR")
    return list(jieba.cut(text))


def chinese_f1(output: str, reference: str) -> float:
    def bare(word: str) -> str:
        letters = word.lower().translate(NO_PUNCTUATION)
        return "".join(each for each in letters if not (each.isspace() or unicodedata.category(each)[0] == "P"))

    return overlap(*(list(filter(None, map(bare, chinese_words(text)))) for text in (output, reference)))


def rouge_l(output: str, reference: str) -> float:
    from rouge import Rouge

    try:
        return Rouge(metrics=["rouge-l"]).get_scores([output], [reference], avg=True)["rouge-l"]["f"]
    except (ValueError, RecursionError):  # LongBench also gives 0 where the package fails, as on no words.
        return 0.0


def chinese_rouge_l(output: str, reference: str) -> float:
    return rouge_l(*(" ".join(chinese_words(text)) for text in (output, reference)))


def classification(classes: Sequence[str], output: str, reference: str) -> float:
    named = [each for each in classes if each in output and (each == reference or each not in reference)]
    return 1 / len(named) if reference in named else 0.0


def number_share(output: str, reference: str) -> float:
    """The share of the output's runs of digits that are the reference's number."""
    runs, wanted = re.findall(r"\d+", output), re.findall(r"\d+", reference)[:1]
    return sum(run in wanted for run in runs) / len(runs) if runs else 0.0


def code_similarity(output: str, reference: str) -> float:
    with warnings.catch_warnings(action="ignore"):  # It asks for Levenshtein, which would change the scores.
        from fuzzywuzzy import fuzz

    lines = (line for line in output.lstrip("\n").split("\n") if not re.search("`|#|//", line))
    return fuzz.ratio(next(lines, ""), reference) / 100


def first_line(scorer: Scorer) -> Scorer:
    return lambda output, reference: scorer(output.lstrip("\n").partition("\n")[0], reference)


def choice_letter(output: str, reference: str) -> float:
    plain = output.replace("*", "")
    found = re.search(r"The correct answer is \(([A-D])\)", plain) or re.search(
        r"The correct answer is ([A-D])", plain
    )
    return float(found is not None and found[1] == reference)


def final_number(output: str, reference: str) -> float:
    """The number after `####`, or else the last one, since models are not asked for that mark."""

    def answer(text: str) -> Decimal | None:
        _, mark, after = text.rpartition("####")
        numbers = NUMBER.findall(after)
        return Decimal(numbers[0 if mark else -1].replace(",", "")) if numbers else None

    return float(answer(output) is not None and answer(output) == answer(reference))


def contains(output: str, reference: str) -> float:
    return float(reference.lower() in output.lower())
