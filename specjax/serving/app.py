"""The routes."""

import asyncio
import hmac
import json
import time
from collections.abc import AsyncIterator, Mapping
from typing import Any

import fastapi
import prometheus_client
from fastapi.responses import Response, StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from specjax.engine import Request
from specjax.errors import SpecjaxError
from specjax.serving.protocol import Call, Refusal, bad_request, read_call
from specjax.serving.replies import Json, Reply
from specjax.serving.service import Order, Service

BODY_SECONDS = 60
HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


def make_app(
    service: Service, defaults: Mapping[str, Any], api_key: str | None, max_body_bytes: int
) -> fastapi.FastAPI:
    """`defaults` are request options, for calls that leave them out."""
    watchers = set[asyncio.Task[None]]()  # The loop itself holds tasks only weakly.
    card = {"id": service.name, "object": "model", "created": int(time.time()), "owned_by": "specjax"}
    card["max_model_len"] = service.context

    async def authorize(http: fastapi.Request) -> None:
        scheme, _, given = http.headers.get("authorization", "").partition(" ")
        is_bearer = scheme.lower() == "bearer"
        if api_key and not (is_bearer and hmac.compare_digest(given.encode(), api_key.encode())):
            raise Refusal(401, "send the server's key as `Authorization: Bearer KEY`", code="invalid_api_key")

    def check_model(name: str | None) -> None:
        if name not in (None, "", service.name):
            raise Refusal(404, f"this server has only the model {service.name!r}", "model", "model_not_found")

    def prepare(data: bytes, is_chat: bool) -> tuple[Call, list[tuple[Request, list[int]]]]:
        call = read_call(data, is_chat, defaults, service.context)
        check_model(call.envelope.model)
        service.require_room(len(call.prompts) * call.envelope.n)  # Before the work of tokenizing.
        try:
            tokenized = [(prompt, service.tokenize(prompt)) for prompt in call.prompts]
        except SpecjaxError as error:
            raise bad_request(error, "messages" if is_chat else "prompt") from error
        return call, [(choice, ids) for prompt, ids in tokenized for choice in call.choices(prompt)]

    async def answer(http: fastapi.Request, is_chat: bool) -> Response:
        data, arrival = await read_body(http, max_body_bytes), time.perf_counter()
        call, requests = await asyncio.to_thread(prepare, data, is_chat)
        order = service.submit(requests, arrival)
        watchers.add(watcher := asyncio.create_task(cancel_on_disconnect(http, order)))
        watcher.add_done_callback(watchers.discard)
        reply = Reply(call, order.jobs, service.name, service.tokenizer, service.max_drafts)
        if call.envelope.stream:
            headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
            return StreamingResponse(events(order, reply), headers=headers, media_type="text/event-stream")
        return as_json(reply.whole([update async for updates, _ in order.news() for update in updates]))

    app = fastapi.FastAPI(openapi_url=None, exception_handlers={Refusal: refuse, HTTPException: refuse})
    v1 = fastapi.APIRouter(prefix="/v1", dependencies=[fastapi.Depends(authorize)])

    @v1.post("/completions")
    async def completions(http: fastapi.Request) -> Response:
        return await answer(http, is_chat=False)

    @v1.post("/chat/completions")
    async def chat_completions(http: fastapi.Request) -> Response:
        return await answer(http, is_chat=True)

    @v1.get("/models")
    @v1.get("/models/")
    async def models() -> Response:
        return as_json({"object": "list", "data": [card]})

    @v1.get("/models/{name:path}")
    async def model(name: str) -> Response:
        check_model(name)
        return as_json(card)

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        if not service.is_healthy:
            raise Refusal(503, "the engine has stopped")
        return as_json({"status": "ok"})

    @app.get("/metrics")
    async def metrics() -> Response:
        text = prometheus_client.generate_latest(service.metrics.registry)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    app.include_router(v1)
    return app


async def read_body(http: fastapi.Request, limit: int) -> bytes:
    """It is refused as soon as it is announced or seen to be too long."""
    too_large = Refusal(413, f"the body is over {limit:,} bytes; shorten it, or raise max_body_bytes")
    if int(http.headers.get("content-length", 0)) > limit:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_SECONDS):  # Or a stalled client would hold up a drain for ever.
            async for part in http.stream():
                body += part
                if len(body) > limit:
                    raise too_large
    except TimeoutError as error:
        raise Refusal(408, f"the body did not arrive within {BODY_SECONDS} seconds") from error
    except ClientDisconnect as error:
        raise Refusal(400, "the body was cut short") from error
    return bytes(body)


async def cancel_on_disconnect(http: fastapi.Request, order: Order) -> None:
    """The server also reports a disconnect once the response has been sent."""
    try:
        while (await http.receive())["type"] != "http.disconnect":
            pass
    finally:
        order.cancel()


async def events(order: Order, reply: Reply) -> AsyncIterator[str]:
    try:
        async for news in order.news():
            yield "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in reply.chunks(*news))
    except Refusal as refusal:  # The status has already been sent.
        yield f"data: {json.dumps(refusal.body)}\n\n"
    yield "data: [DONE]\n\n"


async def refuse(http: fastapi.Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        hint = "" if http.url.path.startswith("/v1/") else "; the OpenAI routes are under /v1"
        refusal = Refusal(error.status_code, f"{error.detail}: {http.method} {http.url.path}{hint}")
        return as_json(refusal.body, refusal.status, error.headers)
    assert isinstance(error, Refusal)
    return as_json(error.body, error.status, HEADERS.get(error.status))


def as_json(body: Json, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    """In ASCII, since an error may quote a lone surrogate."""
    return Response(json.dumps(body), status, headers, "application/json")
