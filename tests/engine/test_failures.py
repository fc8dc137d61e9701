"""An engine outlives a failed request, an interrupt and a fork."""

import contextlib
import itertools
import json
import queue
import subprocess
import sys
import threading

import pytest

from specjax import Engine, SpecjaxError
from tests.helpers import SMALL_PAGES, all_free, damaged_checkpoint, ids

GOOD, LENGTH = [9, 3], 8
FORK = """
import os, signal, sys, specjax
engine = specjax.Engine(sys.argv[1], draft_model=sys.argv[1], method=sys.argv[2], dtype="float32")
if not os.fork():
    signal.alarm(100)
    print(len(engine.generate("hi", max_tokens=3).token_ids), flush=True)
    os._exit(0)
sys.exit(os.wait()[1] != 0)
"""


@pytest.fixture(scope="module")
def plain(tiny_folder):
    return Engine(tiny_folder(), method="plain", **SMALL_PAGES)


@pytest.fixture(scope="module")
def broken(plain, tiny_folder, tmp_path_factory):
    """A checkpoint with NaN for one token, a prompt that holds it, and one whose answer comes to it."""
    good, late = (plain.generate(ids(prompt, max_tokens=LENGTH)).token_ids for prompt in (GOOD, [20, 21]))
    token = next(each for each in late[1:-1] if each not in {*GOOD, *good, 20, 21, late[0]})
    folder = damaged_checkpoint(
        tiny_folder(), tmp_path_factory.mktemp("nan"), "model.embed_tokens.weight", token
    )
    return folder, [*GOOD * 4, token], [20, 21]


def test_nan_logits_fail_their_request_and_no_other(plain, broken):
    folder, *bad_prompts = broken
    engine = Engine(folder, method="plain", **SMALL_PAGES)
    expected = plain.generate(ids(GOOD, max_tokens=LENGTH)).token_ids
    for bad in bad_prompts:
        answered = {}
        with pytest.raises(SpecjaxError, match=r"prompts\[1\]: .*logits are NaN or infinite"):
            for update in engine.stream([ids(GOOD), ids(bad), ids(GOOD)], max_tokens=LENGTH):
                answered |= {update.index: update.completion.token_ids} if update.completion else {}
        assert answered == {0: expected, 2: expected}
    assert all_free(engine)


def test_nan_logits_fail_the_command(cli, broken, tmp_path):
    folder, bad, _ = broken
    settings = [f"--set={key}={value}" for key, value in SMALL_PAGES.items()]
    (tmp_path / "rows.jsonl").write_text(
        "\n".join(json.dumps({"prompt_token_ids": each}) for each in (bad, GOOD))
    )
    command = ["generate", "--model", folder, "--method", "plain", "--batch-size", 8, *settings]
    outcome = cli(*command, "--max-tokens", LENGTH, "--input", tmp_path / "rows.jsonl", "--json")
    assert (outcome.status, len(outcome.rows[1]["token_ids"])) == (1, LENGTH)
    assert "NaN" in outcome.rows[0]["error"]
    alone = cli(*command, "--raw", "uv")
    assert alone.status == 2
    assert "NaN" in alone.err


@contextlib.contextmanager
def interrupted_at(moment):
    """Python raises KeyboardInterrupt as a function starts, or as a call into C returns."""
    moments = itertools.count()

    def profile(frame, event, _):
        module = frame.f_globals.get("__name__", "")
        is_ours = module.startswith("specjax.engine") or module in ("threading", "queue")
        is_generator = frame.f_code.co_flags & 0x20  # An error is lost while one is being collected.
        if is_ours and event in ("call", "c_return") and not is_generator and next(moments) == moment:
            raise KeyboardInterrupt

    sys.setprofile(profile)
    try:
        yield
    finally:
        sys.setprofile(None)


def test_an_interrupt_at_any_moment_leaves_the_engine_working(plain):
    request, answers = ids(GOOD, max_tokens=2), queue.SimpleQueue()
    expected = plain.generate(request).token_ids
    for moment in itertools.count():
        with contextlib.suppress(KeyboardInterrupt), interrupted_at(moment):
            plain.generate(request)
            break
        threading.Thread(target=lambda: answers.put(plain.generate(request)), daemon=True).start()
        assert answers.get(timeout=30).token_ids == expected
    assert moment > 100
    assert all_free(plain)


@pytest.mark.thorough
def test_a_process_may_fork_before_its_first_request(tiny_folder):
    command = [sys.executable, "-c", FORK, tiny_folder(), "auto"]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout == "3\n"
