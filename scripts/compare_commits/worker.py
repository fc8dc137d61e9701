"""Generates on demand with whichever specjax is on the path, through its public `Engine` alone.

Its argument is the engine's options in JSON. It answers each request on standard input with two lines of JSON:
one at the first token, and one at the end.
"""

import json
import sys
import time

import specjax


def main() -> None:
    engine = specjax.Engine(**json.loads(sys.argv[1]))
    for line in sys.stdin:
        start, updates = time.perf_counter(), engine.stream(specjax.Request(**json.loads(line)))
        first = next(updates)
        print(json.dumps({"package": specjax.__file__}), flush=True)
        completion = [first, *updates][-1].completion
        seconds = time.perf_counter() - start
        assert completion is not None
        answer = {
            "token_ids": completion.token_ids,
            "accepted_length": completion.stats.mean_accepted_length,
            "decode_seconds": completion.stats.decode_seconds,
            "seconds": seconds,
        }
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main()
