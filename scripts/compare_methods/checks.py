"""What the heats do not show: how soon a stored document answers, and what `dustin` loses."""

import time

from scripts.compare_methods.heats import BOOKS, HEATS, QUESTIONS
from scripts.compare_methods.running import Bench
from specjax import Request
from specjax.evaluation.records import Record

CONTEXT, ANSWER = 7680, 20  # tokens


def first_token(bench: Bench) -> Record:
    """Asks two new engines the same question. It must run before anything else has stored the document."""
    request, runs = (
        Request(prompt_token_ids=bench.prompt(BOOKS[-1], CONTEXT, QUESTIONS[0]), max_tokens=ANSWER),
        [],
    )
    for _ in range(2):
        engine = bench.engine(CONTEXT, method="plain")
        start = time.perf_counter()
        times, updates = zip(
            *((time.perf_counter() - start, each) for each in engine.stream(request)), strict=True
        )
        runs.append((times[0], updates[-1].completion))
    (cold, first), (warm, second) = runs
    if first.stats.cached_tokens:
        raise SystemExit("the document is stored already; delete the prompts folder to time a first run")
    return {"cold": cold, "warm": warm, "same": first.token_ids == second.token_ids}


def needles(bench: Bench) -> Record:
    """Asks for each number that the documents hide, and returns whether each method gave it."""
    methods = {"plain": {"method": "plain"}, "dustin": HEATS["draft-model"].methods["dustin (lossy)"].settings}
    asked = [
        (bench.prompt(book, CONTEXT, f"What is the special magic number for {city}?"), number)
        for book in BOOKS
        for city, number in bench.document(book, CONTEXT).needles.items()
    ]
    recalled = {}
    for name, settings in methods.items():
        answers = bench.engine(CONTEXT, **settings).generate(
            [Request(prompt_token_ids=ids, max_tokens=ANSWER) for ids, _ in asked]
        )
        recalled[name] = [number in answer.text for (_, number), answer in zip(asked, answers, strict=True)]
    return recalled
