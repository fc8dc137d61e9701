"""Two replicas behind sglang-router, started as docs/vllm.md says."""

import contextlib
import re
import shlex
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest

from scripts.serving.process import serving

RECIPE = re.search(
    r"^python -m sglang_router.*$", (Path(__file__).parents[2] / "docs/vllm.md").read_text(), re.MULTILINE
)[0]
TOPICS = [f"{word} " * 30 for word in ("apple", "birch", "cedar", "daisy", "elder", "ferns")]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextlib.contextmanager
def routing(replicas):
    urls, port = iter(str(each.client.base_url).removesuffix("/v1/") for each in replicas), free_port()
    flags = shlex.split(re.sub(r"http://\S+", lambda _: next(urls), RECIPE))[1:]
    flags += [
        "--host",
        "127.0.0.1",
        "--port",
        port,
        "--prometheus-host",
        "127.0.0.1",
        "--prometheus-port",
        free_port(),
    ]
    command = [sys.executable, *map(str, flags), "--log-level", "error"]
    with (
        subprocess.Popen(command) as process,
        openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0) as client,
    ):
        try:
            for _ in range(600):
                with contextlib.suppress(openai.APIError):
                    client.models.list()
                    break
                time.sleep(0.1)
            yield client
        finally:
            process.kill()


@pytest.mark.thorough
def test_second_turns_are_cached_and_a_killed_replica_is_left_out(chat_folder):
    flags = [
        chat_folder(),
        "--method",
        "plain",
        "--batch-size",
        2,
        "--served-model-name",
        "m",
        "--set",
        "page_size=16",
        "--set",
        "kv_tokens=8192",
    ]
    with serving(*flags) as first, serving(*flags) as second, routing([first, second]) as client:

        def turn(messages, tokens=8):
            options = {"max_tokens": tokens, "extra_body": {"ignore_eos": True}}
            return client.chat.completions.create(model="m", messages=messages, **options)

        chats = [[{"role": "user", "content": topic}] for topic in TOPICS]
        with ThreadPoolExecutor(len(chats)) as pool:  # New prompts go to the replica with the least load.
            answers = list(pool.map(turn, chats, [200] * len(chats)))
        assert all(each.metrics()["vllm:request_success_total"] for each in (first, second))
        for chat, answer in reversed(list(zip(chats, answers, strict=True))):  # Taking turns would miss.
            chat += [
                {"role": "assistant", "content": answer.choices[0].message.content[:40]},
                {"role": "user", "content": "go on"},
            ]
            assert turn(chat).usage.prompt_tokens_details.cached_tokens > answer.usage.prompt_tokens - 16

        first.process.kill()
        first.process.wait()
        before = second.metrics()["vllm:request_success_total"]
        assert all(turn(chat).usage.completion_tokens for chat in chats)
        assert second.metrics()["vllm:request_success_total"] == before + len(chats)
