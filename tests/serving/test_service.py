import asyncio

import jax
import pytest

from specjax import Engine, Request
from specjax.serving.logprobs import shown
from specjax.serving.refusal import Refusal
from specjax.serving.service import Service


def test_a_failed_batch_loses_its_requests_but_not_the_service(tiny_folder, monkeypatch, caplog):
    async def answer():
        submission = service.submit([(Request("a", max_tokens=5), [0])], arrival=0.0)
        return [update async for updates, _ in submission.batches() for update in updates][
            -1
        ].completion.token_ids

    with Service(Engine(tiny_folder(), method="plain"), name="tiny", max_queue=0) as service:
        expected = asyncio.run(answer())
        with monkeypatch.context() as patch:
            patch.setattr(service.engine.core.runner, "decode", lambda *_: 1 / 0)
            with pytest.raises(Refusal, match="lost") as caught:
                asyncio.run(answer())
        assert (caught.value.status, asyncio.run(answer()), service.is_healthy) == (500, expected, True)
        assert "ZeroDivisionError" in caplog.text
        assert service.metrics.compilations._value.get() == 0
        jax.jit(lambda x: x + 1)(1)
        assert service.metrics.compilations._value.get() == 1
    assert not service.is_healthy


def test_a_part_of_a_character_is_shown_as_its_bytes():
    assert [shown(each) for each in ("é".encode(), b"\xe2\x80")] == ["é", "bytes:\\xe2\\x80"]
