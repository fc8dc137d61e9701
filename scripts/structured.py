"""Times the extraction of JSON from a document, with and without a schema, on SmolLM2-1.7B."""

import argparse
import functools
import json
import random
from pathlib import Path
from typing import Any

import jsonschema

from scripts.common.smollm2 import LARGE, SMALL
from scripts.common.tables import print_header, print_row
from scripts.common.timing import Ratio, interleave
from specjax import Completion, Engine
from specjax.engine.source import Source
from specjax.utils.files import read_text

FIELDS = {
    "headline": {"type": "string"},
    "main_person_or_group": {"type": "string"},
    "location": {"type": "string"},
}
FIELDS |= {"opening_sentence": {"type": "string"}}
LIST: dict[str, Any] = {"type": "array", "items": {"type": "string"}, "minItems": 2, "maxItems": 3}
SCHEMA: dict[str, Any] = {
    "type": "object",
    "properties": FIELDS | {"key_facts": LIST},
    "required": [*FIELDS, "key_facts"],
    "additionalProperties": False,
}
ASK = "Extract the details of the article above, in its own words, as JSON with the keys {}."


def articles(spec_bench: Path) -> list[str]:
    rows = map(json.loads, read_text(spec_bench).splitlines())
    texts = [row["turns"][0].removeprefix("Summarize: ") for row in rows if row["category"] == "summarization"]
    random.Random(0).shuffle(texts)
    return [text for text in texts if len(text) < 3000]


def speed(done: Completion) -> float:
    return (len(done.token_ids) - 1) / done.stats.decode_seconds


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m scripts.structured", description=__doc__)
    parser.add_argument("spec_bench", type=Path, help="its question.jsonl, for the news articles")
    parser.add_argument("--articles", type=int, default=7)
    parser.add_argument("--skip", type=int, default=0, help="so many of the first articles")
    arguments, target = parser.parse_args(), Source(LARGE)
    plain = Engine(target, method="plain", max_context=2048)
    # No answer is drafted from an earlier one.
    auto = Engine(target, draft_model=SMALL, max_context=2048, output_cache_tokens=0)

    def answer(engine: Engine, options: dict[str, Any], text: str) -> Completion:
        prompt = f"{text}\n\n{ASK.format(', '.join(SCHEMA['required']))}"
        return engine.generate(prompt, **options)

    schema = {"structured_outputs": {"json": SCHEMA}}
    sides = {
        "`plain`, no schema": functools.partial(answer, plain, {"max_tokens": 48, "ignore_eos": True}),
        "`plain`": functools.partial(answer, plain, schema),
        "`auto`": functools.partial(answer, auto, schema),
    }
    texts = articles(arguments.spec_bench)[arguments.skip :][: 1 + arguments.articles]
    free, held, drafted = interleave(sides, texts, warm_up=1).values()
    for each in held:
        if each.finish_reason == "stop":
            jsonschema.validate(json.loads(each.text), SCHEMA)
    print_header("With the schema", "Over", "Tokens a second", "Accepted length", "`plain`'s tokens")
    print_row("`plain`", "`plain` without it", Ratio.of(map(speed, held), map(speed, free)), "", "")
    accepted = sum(len(each.token_ids) - 1 for each in drafted) / sum(each.stats.rounds for each in drafted)
    same = sum(ours.token_ids == theirs.token_ids for ours, theirs in zip(drafted, held, strict=True))
    ratio = Ratio.of(map(speed, drafted), map(speed, held))
    print_row("`auto`", "`plain` with it", ratio, f"{accepted:.2f}", f"{same} of {len(held)}")
    print(f"\nAnswers: {[len(each.token_ids) for each in held]} tokens. {drafted[-1].stats.choice}")
    print(drafted[-1].text)


if __name__ == "__main__":
    main()
