"""LongBench's metrics. They keep its scorer's oddities, since scores must compare with published ones."""

import collections
import re
import string
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from specjax.evaluation.scoring import Scorer

NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
# Its list is not Unicode's: it has the closing title mark but not the opening one, and some symbols.
CHINESE_PUNCTUATION = re.compile(
    "[\u2013\u2014\u2018\u2019\u201b-\u201f\u2026\u2027\u3001-\u3003\u300b-\u3011\u3014-\u301f\u3030\u303e\u303f"
    "\ufe4f\uff01-\uff0d\uff0f\uff1a-\uff20\uff3b-\uff40\uff5b-\uff64]"
)


def overlap(output: Sequence[str], reference: Sequence[str]) -> float:
    """Returns the F1 score of two lists of words, as multisets."""
    if not (shared := (collections.Counter(output) & collections.Counter(reference)).total()):
        return 0.0
    precision, recall = shared / len(output), shared / len(reference)
    return 2 * precision * recall / (precision + recall)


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
        return "".join(CHINESE_PUNCTUATION.sub("", word.lower().translate(NO_PUNCTUATION)).split())

    return overlap(*(list(filter(None, map(bare, chinese_words(text)))) for text in (output, reference)))


def rouge_l(output: str, reference: str) -> float:
    """Returns the ROUGE-L F-score.

    As in LongBench, it is 0 where the `rouge` package fails: on no words, and on a sentence too long for its
    recursion.
    """
    from rouge import Rouge

    # A new thread has an empty stack, so the score does not depend on how deep the caller is.
    with ThreadPoolExecutor(1) as thread:
        scores = thread.submit(Rouge(metrics=["rouge-l"]).get_scores, [output], [reference], avg=True)
    try:
        return scores.result()["rouge-l"]["f"]
    except (ValueError, RecursionError):
        return 0.0


def chinese_rouge_l(output: str, reference: str) -> float:
    return rouge_l(*(" ".join(chinese_words(text)) for text in (output, reference)))


def classification(classes: Sequence[str], output: str, reference: str) -> float:
    """Scores 1 over the number of classes that the output names, if the reference is among them.

    As in LongBench, a class that is only a part of the reference is dropped, unless the one before it just was.
    """
    named, dropped = list[str](), False
    for each in (each for each in classes if each in output):
        dropped = not dropped and each != reference and each in reference
        if not dropped:
            named.append(each)
    return 1 / len(named) if reference in named else 0.0


def number_share(output: str, reference: str) -> float:
    """Returns the share of the output's runs of digits that are the reference's number."""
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
