"""Scores for users' own rows and for GSM8K. A scorer gives 0 to 1 for an output and one reference."""

import re
import unicodedata
from collections.abc import Callable
from decimal import Decimal
from typing import TypeAlias

Scorer: TypeAlias = Callable[[str, str], float]

NUMBER = re.compile(
    r"""(
    \\(?:frac|sqrt)(?:\[\d+\])?(?:\{(?:[^{}]|\{[^{}]*\})*\}){1,2} | √\d+ | \^-?\d+  # A formula is one term.
    | (?:(?<![\da-z)])-\$?)?  # A dash after a word or a number is no sign.
    (?<![\da-z])
    (?:
        \d+(?:(?:[/:]\d+)+|(?:\.\d+){2,})  # So is a fraction, a time, a version or a power.
        | \d+(?:\.\d+)?\^(?:-?\d+|[a-z])
        | [1-9]\d{0,2}(?:,\d{3})+(?!\d)(?:\.\d+)?
        | (?<!\d,)\d+,\d+(?![\d)\]]|[,.]\d)  # A decimal comma, unlike those of 1,2,3 and (3,4).
        | \d+(?:\.\d+)?(?:e[-+]?\d{1,3}(?!\d))?
        | (?<![\w.])\.\d+
    ))""",
    re.VERBOSE | re.IGNORECASE,
)
THOUSANDS = re.compile(r"-?[1-9]\d{0,2}(?:,\d{3})+(?:\.\d+)?")
# Other spellings of fractions, powers and the decimal comma.
SPELLINGS = (
    (r"\\[dt]frac", r"\\frac"),
    (r"\\frac(?:\{(-?\d+)\}|(\d))(?:\{(\d+)\}|(\d))", r"\1\2/\3\4"),
    (r"\^\{(-?\w+)\}", r"^\1"),
    (r"(?<=\d)\*\*(?=\d)", "^"),
    (r"(?<=\d)\{,\}(?=\d)", ","),
)
SUPERSCRIPT = re.compile("[⁰¹²³⁴-⁹]+")
TEX_THOUSANDS = re.compile(r"(?<=\d)(?:\{,\}|,\\!|\\,) ?(?=\d{3})")
# Thai, Lao, Myanmar, Khmer, kana and Han put no spaces between words, and Korean none before a particle.
UNSPACED = re.compile(
    "[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u9fff\uac00-\ud7af\U00020000-\U0003ffff]"
)

# A numbered Markdown heading: `#### 1. Add`, or a number and words with more lines below.
HEADING = r"\d+[.):] +\S|\d(?=.*[^\W\d]).*\n\s*\S"
OFFICIAL_ANSWER = re.compile(rf"#### (?!{HEADING})(-?[0-9.,]*[0-9][0-9.,]*)")  # what GSM8K's own scorer reads
DECORATED_ANSWER = re.compile(r"####[ *$\\]*(-?\d[\d,.]*)[ *$]*$", re.MULTILINE)


def plain_numbers(text: str) -> str:
    return TEX_THOUSANDS.sub(",", text).replace("\N{MINUS SIGN}", "-")


def plain_formulas(text: str) -> str:
    for spelling, plain in SPELLINGS:
        text = re.sub(spelling, plain, text)
    return SUPERSCRIPT.sub(lambda power: "^" + unicodedata.normalize("NFKC", power[0]), text)


def value_of(number: str) -> Decimal | str:
    """Returns a number's value. A fraction, a time, a version or a formula stays text."""
    if re.search(r"[/:^√\\]|\..*\.", number):
        return "".join(number.split())
    number = number.replace("$", "")
    return Decimal(number.replace(",", "" if THOUSANDS.fullmatch(number) else "."))


def words_of(text: str) -> list[str]:
    """Splits text into words.

    A symbol is a word of its own, so that `C` does not match `C++`. Other punctuation only separates words.
    """

    def spaced(letter: str) -> str:
        kind = unicodedata.category(letter)[0]
        if kind == "S" or letter == "#" or (kind != "P" and UNSPACED.match(letter)):
            return f" {letter} "
        return " " if kind == "P" else letter

    return "".join(map(spaced, text)).split()


def terms_of(text: str) -> list[Decimal | str]:
    """Returns the words and numbers of a text, in order."""
    parts = NUMBER.split(plain_formulas(plain_numbers(unicodedata.normalize("NFC", text.casefold()))))
    return [term for at, part in enumerate(parts) for term in ([value_of(part)] if at % 2 else words_of(part))]


def is_currency(term: Decimal | str) -> bool:
    return isinstance(term, str) and unicodedata.category(term[0]) == "Sc"


def whole_words(output: str, reference: str) -> float:
    """Whether the output holds the reference's words in a row, with numbers compared by value."""
    said, wanted = terms_of(output), terms_of(reference)
    if not all(map(is_currency, wanted)):  # The output "18" matches the reference "$18".
        said, wanted = ([term for term in terms if not is_currency(term)] for terms in (said, wanted))
    if not wanted:  # The reference is all punctuation.
        return float(reference.strip() in output)
    return float(any(said[at : at + len(wanted)] == wanted for at in range(len(said))))


def gsm8k(output: str, reference: str) -> float:
    """Scores a GSM8K output. The official rule compares what follows the first `#### ` as text.

    Models are not asked for that mark, so without it the last number is compared by value.
    """
    output, wanted = plain_numbers(output), marked_number(reference) or ""
    if official := OFFICIAL_ANSWER.search(output):
        return float(official[1].replace(",", "") == wanted)
    found = NUMBER.findall(marked_number(output) or plain_formulas(output))
    numbers = [each for each in found if not each.startswith("^")]  # The 2 of m^2 belongs to the unit.
    return float(bool(numbers) and [value_of(numbers[-1])] == terms_of(wanted))


def marked_number(text: str) -> str | None:
    marked = OFFICIAL_ANSWER.search(text) or DECORATED_ANSWER.search(text)
    return marked[1].replace(",", "") if marked else None


def own_row(output: str, reference: str) -> float:
    """Scores an output for a user's own row, by whole words.

    A reference that ends like GSM8K's, as in `#### 18`, gets GSM8K's rule, whatever the row calls its prompt.
    """
    last_line = reference.rstrip().rpartition("\n")[2]
    return gsm8k(output, last_line) if marked_number(last_line) else whole_words(output, reference)
