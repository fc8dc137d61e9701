"""Times PyTorch's attention. It is a program of its own, which has the card before JAX takes its memory.

Its one argument is a JSON object of `time_attention`'s arguments, and it prints one of results.
"""

import importlib
import json
import statistics
import sys
import time
from typing import Any

TURNS, CALLS = 7, 64


def time_attention(
    device: str, contexts: list[int], widths: list[int], rotated_bytes: int, heads: int, kv_heads: int, dim: int
) -> dict[str, Any]:
    torch = importlib.import_module("torch")  # It is no dependency, so no type checker can count on it.
    if device == "cuda" and not torch.cuda.is_available():
        return {"missing": "PyTorch sees no CUDA device"}
    wait = torch.cuda.synchronize if device == "cuda" else torch.cpu.synchronize

    def random(*shape: int) -> Any:
        return torch.randn(shape, dtype=torch.bfloat16, device=device)

    def seconds(q: Any, layers: list[Any]) -> float:
        start = time.perf_counter()
        for call in range(CALLS):
            k, v = layers[call % len(layers)]
            torch.nn.functional.scaled_dot_product_attention(q, k, v, enable_gqa=q.shape[1] != kv_heads)
        wait()
        return (time.perf_counter() - start) / CALLS

    times = []
    for context in contexts:
        count = min(32, rotated_bytes // (4 * context * kv_heads * dim))
        layers = [random(2, 1, kv_heads, context, dim).unbind() for _ in range(count)]
        for width in widths:
            # With no mask a group's heads can pass for more queries, so that KV is read once.
            forms = random(1, heads, width, dim), random(1, kv_heads, width * heads // kv_heads, dim)
            best = min(statistics.median(seconds(q, layers) for _ in range(TURNS)) for q in forms)
            times.append({"context": context, "queries": width, "microseconds": 1e6 * best})
    return {"version": torch.__version__, "times": times}


if __name__ == "__main__":
    print(json.dumps(time_attention(**json.loads(sys.argv[1]))))
