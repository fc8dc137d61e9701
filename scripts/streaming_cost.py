"""What streaming costs where there is no transfer to hide: `specstream` beside resident `draft`, at 4K.

Each prefills once. They then take turns to decode, so that drift in the machine touches both alike.
"""

import argparse
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from specjax import Engine, Request
from specjax.engine.source import Source
from specjax.utils.files import read_text

TARGET, SMALL = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("360M", "135M"))
CONTEXT, TURNS, TOKENS_A_TURN = 4096, 15, 32


def turns(engine: Engine, prompt: list[int]) -> Iterator[float]:
    """Tokens a second in each turn."""
    stream = engine.stream(
        Request(prompt_token_ids=prompt, max_tokens=2 * TURNS * TOKENS_A_TURN, ignore_eos=True)
    )
    next(stream)
    (job,) = engine._start().running.values()
    for _ in range(TURNS):
        before, start = len(job.output), time.perf_counter()
        while len(job.output) < before + TOKENS_A_TURN:
            next(stream)
        yield (len(job.output) - before) / (time.perf_counter() - start)
    stats, moved = job.stats, job.stats.host_bytes_read / 1e6
    traffic = f"{moved / stats.rounds:.1f} MB a round, {moved / len(job.output):.1f} a token"
    print(f"{stats.method}: accepted length {stats.mean_accepted_length:.2f}; from the host {traffic}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m scripts.streaming_cost", description=__doc__)
    parser.add_argument("text", type=Path, help="a book, whose opening is the prompt")
    target, small = Source(TARGET), Source(SMALL)
    prompt = target.tokenizer.encode(read_text(parser.parse_args().text)[: 20 * CONTEXT])[:CONTEXT]
    if len(prompt) < CONTEXT:
        parser.error(f"the text has fewer than {CONTEXT} tokens")
    engines = (
        Engine(target, draft_model=small, method="specstream", offload="always"),
        Engine(target, draft_model=small, method="draft"),
    )
    streamed, resident = np.transpose(list(zip(*(turns(engine, prompt) for engine in engines), strict=True)))
    ratios = streamed / resident
    print(f"specstream {np.median(streamed):.1f} tokens/s, draft {np.median(resident):.1f}")
    print(
        f"median ratio {np.median(ratios):.2f} in {TURNS} pairs, from {ratios.min():.2f} to {ratios.max():.2f}"
    )


if __name__ == "__main__":
    main()
