"""Generated retrieval prompts: one fact in a long run of made-up sentences, and a question about it."""

import random
from collections.abc import Iterator

from specjax.text.tokenizer import Tokenizer
from specjax.utils.errors import SpecjaxError

PEOPLE = ("baker", "surveyor", "old pilot", "archivist", "ferry crew", "night nurse", "apprentice", "mayor")
DEEDS = ("repaired", "painted", "searched", "measured", "sold", "argued about", "carried off", "sketched")
THINGS = ("wooden cart", "brass lamp", "garden wall", "blue boat", "town clock", "map", "orchard gate", "piano")
PLACES = ("harbour", "mill", "north road", "library", "market", "quarry", "bridge", "observatory")
TIMES = ("At dawn", "After the storm", "Last winter", "On market day", "Much later", "Before supper", "In June")
FACTS = (
    ("The serial number of the {thing} is {value}.", "What is the serial number of the {thing}?"),
    ("The door of the {place} opens with the code {value}.", "Which code opens the door of the {place}?"),
)


def needles(tokenizer: Tokenizer, count: int, tokens: int, seed: int) -> Iterator[tuple[list[int], str]]:
    """Yields prompts of about `tokens` tokens with their answers. Each hides its fact at a different depth."""
    draw = random.Random(seed)

    def sentence() -> str:
        words = map(draw.choice, (TIMES, PEOPLE, DEEDS, THINGS, PLACES))
        return "{} the {} {} the {} near the {}.".format(*words)

    each = len(tokenizer.encode(" ".join(sentence() for _ in range(50)))) / 50
    for index in range(count):
        blanks = {
            "thing": draw.choice(THINGS),
            "place": draw.choice(PLACES),
            "value": draw.randrange(10**6, 10**7),
        }
        fact, question = (text.format(**blanks) for text in FACTS[index % len(FACTS)])
        sentences = [sentence() for _ in range(int(0.95 * tokens / each))]
        sentences.insert(len(sentences) * (index + 1) // (count + 1), fact)
        text = f"{' '.join(sentences)}\n\n{question}"
        try:
            ids = tokenizer.encode_chat([{"role": "user", "content": text}])
        except SpecjaxError:  # A base model has no chat template.
            ids = tokenizer.encode(f"{text}\nAnswer:")
        yield ids, str(blanks["value"])
