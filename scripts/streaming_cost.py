"""Times `specstream` beside resident `draft` at 4K, to show what streaming costs with no transfer to hide.

Each prefills once, and they then take turns to decode.
"""

import argparse
import functools
import statistics
import time
from pathlib import Path

from scripts.common.smollm2 import MEDIUM, SMALL
from scripts.common.timing import Ratio, interleave
from specjax import Engine, Request
from specjax.engine.request_state import RequestState
from specjax.engine.source import Source
from specjax.utils.files import read_text

CONTEXT, TURNS, TOKENS_A_TURN = 4096, 15, 32


def take_turn(engine: Engine, request: RequestState, tokens: int) -> float:
    """Steps the engine until the request has at least so many more tokens, and returns the tokens a second."""
    before, start = len(request.output), time.perf_counter()
    while len(request.output) < before + tokens:
        if request.finished:
            raise RuntimeError("the request ended before its last turn")
        engine.frontend.step()
    return (len(request.output) - before) / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m scripts.streaming_cost", description=__doc__)
    parser.add_argument("text", type=Path, help="a book, whose opening is the prompt")
    book, target, small = read_text(parser.parse_args().text), Source(MEDIUM), Source(SMALL)
    if len(prompt := target.tokenizer.encode(book[: 20 * CONTEXT])[:CONTEXT]) < CONTEXT:
        parser.error(f"the text has fewer than {CONTEXT} tokens")
    request = Request(prompt_token_ids=prompt, max_tokens=4 * TURNS * TOKENS_A_TURN, ignore_eos=True)
    sides, states = {}, {}
    for method, offload in {"specstream": "always", "draft": "never"}.items():
        engine = Engine(target, draft_model=small, method=method, offload=offload)
        states[method] = engine.make_request(request, prompt, deliver=lambda update: None)
        engine.frontend.add([states[method]])
        sides[method] = functools.partial(take_turn, engine, states[method])
    speeds = interleave(sides, [1, *[TOKENS_A_TURN] * TURNS], warm_up=1)  # The first turn is the prefill.
    for method, state in states.items():
        stats, moved = state.stats, state.stats.host_bytes_read / 1e6
        print(
            f"{method}: {statistics.median(speeds[method]):.1f} tokens/s, accepted length "
            f"{stats.mean_accepted_length:.2f}; from the host {moved / stats.rounds:.1f} MB a round, "
            f"{moved / len(state.output):.1f} a token"
        )
    print(f"specstream over draft: {Ratio.of(speeds['specstream'], speeds['draft'])}")


if __name__ == "__main__":
    main()
