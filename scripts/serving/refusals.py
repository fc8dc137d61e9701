"""Posts 30 MB bodies of several kinds to a real `specjax serve`, and watches `/health` and its memory.

The server's address space is capped at 3 GiB. It needs Linux. Run it on an idle machine.
"""

import argparse
import http.client
import json
import resource
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import psutil

from scripts.common.tables import print_header, print_row
from scripts.serving.process import Server, serving

SIZE, CAP = 30 * 10**6, 3 * 2**30  # bytes
LONGEST_WAIT, MOST_GROWTH = 0.5, 200 * 10**6  # seconds, bytes
SENTENCE = 'She said "the tide is out", and we walked to the island.\n'


class Refused(NamedTuple):
    status: int
    error: dict[str, Any]
    seconds: float
    longest_wait: float  # for `/health`
    peak_bytes: int  # of the server's resident memory


def prose(size: int = SIZE) -> str:
    return SENTENCE * (size // (len(json.dumps(SENTENCE)) - 2))


def chat(*contents: str) -> dict[str, Any]:
    return {"messages": [{"role": "user", "content": each} for each in contents]}


# Python stores a text with one emoji at four bytes a character.
KINDS: dict[str, Callable[[], dict[str, Any]]] = {
    "prose, as a prompt": lambda: {"prompt": prose()},
    "prose, as a chat": lambda: chat(prose()),
    "140,000 spaces, then prose": lambda: chat(" " * 140_000 + prose()),
    "prose with one emoji": lambda: chat(prose() + "🦜"),
    "Chinese": lambda: chat("潮水退了。" * (SIZE // 15)),
    "one word": lambda: {"prompt": "a" * SIZE},
    "escaped line ends": lambda: {"prompt": "\n" * (SIZE // 2)},
    "4 MB with an emoji, which is parsed": lambda: chat(prose(4 * 10**6) + "🦜"),
    "10 prompts with an emoji each": lambda: {"prompt": [prose(SIZE // 10) + "🦜"] * 10},
    "short messages": lambda: chat(*["Hi"] * (SIZE // 35)),
    "token ids": lambda: {"prompt": [1000] * (SIZE // 6)},
    "empty lists": lambda: {"prompt": [[]] * (SIZE // 4)},
}


def exchange(server: Server, path: str, body: bytes | None = None) -> tuple[int, Any]:
    url = server.client.base_url
    connection = http.client.HTTPConnection(url.host, url.port)
    try:
        connection.request("GET" if body is None else "POST", path, body)
        response = connection.getresponse()
        return response.status, json.load(response)
    finally:
        connection.close()


def refuse(server: Server, body: dict[str, Any]) -> Refused:
    path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
    data, process = json.dumps(body, ensure_ascii=False).encode(), psutil.Process(server.process.pid)

    def health() -> float:
        asked = time.perf_counter()
        exchange(server, "/health")
        return time.perf_counter() - asked

    def samples(measure: Callable[[], Any], until: Future[Any]) -> Iterator[Any]:
        yield measure()
        while not until.done():
            time.sleep(0.002)
            yield measure()

    with ThreadPoolExecutor(3) as pool:
        start, posting = time.perf_counter(), pool.submit(exchange, server, path, data)
        wait = pool.submit(max, samples(health, posting))
        peak = pool.submit(max, samples(lambda: process.memory_info().rss, posting))
        status, answer = posting.result()
        return Refused(status, answer.get("error"), time.perf_counter() - start, wait.result(), peak.result())


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m scripts.serving.refusals", description=__doc__)
    parser.add_argument("serve", nargs="+", help="after `--`, the arguments of `specjax serve`")
    arguments, passed = parser.parse_args(), True
    resource.setrlimit(resource.RLIMIT_AS, (CAP, resource.RLIM_INFINITY))  # The server inherits it.
    with serving(*arguments.serve) as server:
        resource.setrlimit(resource.RLIMIT_AS, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))
        idle = psutil.Process(server.process.pid).memory_info().rss
        print_header("Body", "Status", "Refused in", "Slowest `/health`", "Memory over the idle server's")
        for name, make in KINDS.items():
            status, _, seconds, wait, peak = refuse(server, make())
            print_row(name, status, f"{seconds:.2f} s", f"{wait:.2f} s", f"{(peak - idle) / 1e6:.0f} MB")
            passed &= status == 400 and wait < LONGEST_WAIT and peak - idle < MOST_GROWTH
    raise SystemExit(not passed)


if __name__ == "__main__":
    main()
