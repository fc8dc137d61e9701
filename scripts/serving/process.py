"""A real server process on loopback, and the official client for it."""

import contextlib
import dataclasses
import subprocess
import sys
import threading
import time
from collections.abc import Iterator

import openai
from prometheus_client.parser import text_string_to_metric_families


@dataclasses.dataclass
class Server:
    process: subprocess.Popen[str]
    client: openai.OpenAI
    model: str
    printed: list[str]  # the lines since it began to serve

    @property
    def requests(self) -> list[str]:
        return [line for line in self.printed if " POST " in line]

    @property
    def log(self) -> list[str]:
        """All but the lines for requests."""
        return [line for line in self.printed if " POST " not in line]

    def metrics(self) -> dict[str, float]:
        """Returns the sum of each metric's samples."""
        totals: dict[str, float] = {}
        text = self.client.get(str(self.client.base_url.join("/metrics")), cast_to=str)
        for family in text_string_to_metric_families(text):
            for sample in family.samples:
                totals[sample.name] = totals.get(sample.name, 0.0) + sample.value
        return totals

    def metrics_when(self, running: int, waiting: int = 0) -> dict[str, float]:
        deadline = time.monotonic() + 60
        while time.monotonic() < deadline:
            now = self.metrics()
            if (now["vllm:num_requests_running"], now["vllm:num_requests_waiting"]) == (running, waiting):
                return self.metrics()  # The first scrape may have read some metrics before the change.
            time.sleep(0.01)
        raise TimeoutError(f"the server never had {running} requests running and {waiting} waiting")


@contextlib.contextmanager
def serving(*arguments: object, api_key: str | None = None) -> Iterator[Server]:
    command = [sys.executable, "-m", "specjax", "serve", "--port", "0", *map(str, arguments)]
    command += ["--api-key", api_key] if api_key else []
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert process.stderr is not None
            log = [process.stderr.readline()]
            while not log[-1].startswith("Serving "):
                if not log[-1]:
                    raise RuntimeError(f"the server did not start: {''.join(log)}")
                log.append(process.stderr.readline())
            model, _, url = log[-1].strip().removeprefix("Serving ").rpartition(" at ")
            log.clear()
            threading.Thread(target=log.extend, args=[process.stderr], daemon=True).start()
            with openai.OpenAI(base_url=url, api_key=api_key or "none", max_retries=0) as client:
                yield Server(process, client, model, log)
        finally:
            process.kill()
