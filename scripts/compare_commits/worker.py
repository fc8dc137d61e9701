"""Generates on demand with whichever specjax is on the path, through its public `Engine` alone.

Its argument is the engine's options in JSON. It answers each list of requests on standard input with two
lines of JSON: one at the first token, and one at the end.
"""

import json
import sys
import time

import specjax


def main() -> None:
    engine = specjax.Engine(**json.loads(sys.argv[1]))
    for line in sys.stdin:
        requests = [specjax.Request(**each) for each in json.loads(line)]
        start, completions = time.perf_counter(), dict[int, specjax.Completion | None]()
        arrivals: list[list[float]] = [[] for _ in requests]
        for update in engine.stream(requests):
            arrivals[update.index].append(time.perf_counter() - start)
            if not completions:
                print(json.dumps({"package": specjax.__file__}), flush=True)
            completions[update.index] = update.completion
        ended = [each for _, each in sorted(completions.items()) if each is not None]
        answer = {
            "token_ids": [each.token_ids for each in ended],
            "accepted_length": ended[0].stats.mean_accepted_length,
            "decode_seconds": ended[0].stats.decode_seconds,
            "seconds": time.perf_counter() - start,
            "arrivals": arrivals,
        }
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main()
