"""The HTTP routes of the OpenAI protocol."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeAlias

import fastapi
import prometheus_client
from fastapi.responses import Response, StreamingResponse
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from specjax.engine import Request
from specjax.serving.access import Access
from specjax.serving.body import parse_body, read_body
from specjax.serving.logprobs import Json
from specjax.serving.protocol import Call, bad_request, read_call
from specjax.serving.refusal import Refusal
from specjax.serving.replies import Reply
from specjax.serving.service import Service, Submission
from specjax.utils.errors import SpecjaxError, quoted

LARGE_BODY = 2**20  # bytes
Prepared: TypeAlias = tuple[Call, list[tuple[Request, list[int]]]]
HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


def make_app(service: Service, defaults: Mapping[str, Any], access: Access) -> ASGIApp:
    """Builds the ASGI app. `defaults` are request options, for calls that leave them out."""
    watchers = set[asyncio.Task[None]]()  # The loop itself holds tasks only weakly.
    # Large bodies take turns, so that their memory does not add up and small ones never wait for a thread.
    one_at_a_time = ThreadPoolExecutor(1, "specjax-large-bodies")
    card = {"id": service.name, "object": "model", "created": int(time.time()), "owned_by": "specjax"}
    card["max_model_len"] = service.context

    async def authorize(http: fastapi.Request) -> None:
        http.state.caller = access.caller(http.headers)

    def check_model(name: str | None) -> None:
        if name not in (None, "", service.name):
            raise Refusal(404, f"this server has only the model {service.name!r}", "model", "model_not_found")

    def prepare(data: bytearray, is_chat: bool, caller: str | None) -> Prepared:
        call = read_call(parse_body(data, is_chat, service.context), is_chat, defaults, service.context, caller)
        check_model(call.envelope.model)
        service.require_room(len(call.prompts) * call.envelope.n)  # Before the work of tokenizing.
        requests = []
        for index, prompt in enumerate(call.prompts):
            try:
                ids = service.engine.tokenize(prompt)
            except SpecjaxError as error:
                param = "messages" if is_chat else "prompt"
                raise bad_request(error, param, index if len(call.prompts) > 1 else None) from error
            requests += [(choice, ids) for choice in call.choices(prompt)]
        return call, requests

    async def answer(http: fastapi.Request, is_chat: bool) -> Response:
        data, arrival = await read_body(http, access.endpoint.max_body_bytes), time.perf_counter()
        call, requests = await asyncio.get_running_loop().run_in_executor(
            one_at_a_time if len(data) > LARGE_BODY else None, prepare, data, is_chat, http.state.caller
        )
        submission = service.submit(requests, arrival)
        watchers.add(watcher := asyncio.create_task(cancel_on_disconnect(http, submission)))
        watcher.add_done_callback(watchers.discard)
        reply = Reply(call, submission.states, service.name, service.tokenizer, service.max_drafts)
        if call.envelope.stream:
            headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
            return StreamingResponse(events(submission, reply), headers=headers, media_type="text/event-stream")
        return as_json(reply.whole([update async for updates, _ in submission.batches() for update in updates]))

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
    origins = access.endpoint.allowed_origins
    return guarded(CORSMiddleware(app, origins, allow_methods=["GET", "POST"], allow_headers=["*"]), access)


def guarded(app: ASGIApp, access: Access) -> ASGIApp:
    """Checks the `Host` and `Origin` headers before every route, and before a browser's preflight too."""

    async def guard(scope: Scope, receive: Receive, send: Send) -> None:
        try:
            access.check_browser(Headers(scope=scope))
        except Refusal as refusal:
            await as_json(refusal.body, refusal.status)(scope, receive, send)
        else:
            await app(scope, receive, send)

    return guard


async def cancel_on_disconnect(http: fastapi.Request, submission: Submission) -> None:
    """Cancels a call when its client leaves. It always ends, since a sent response counts as a disconnect."""
    try:
        while (await http.receive())["type"] != "http.disconnect":
            pass
    finally:
        submission.cancel()


async def events(submission: Submission, reply: Reply) -> AsyncIterator[str]:
    try:
        async for updates, is_last in submission.batches():
            yield "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in reply.chunks(updates, is_last))
    except Refusal as refusal:  # The status has already been sent.
        yield f"data: {json.dumps(refusal.body)}\n\n"
    yield "data: [DONE]\n\n"


async def refuse(http: fastapi.Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        hint = "" if http.url.path.startswith("/v1/") else "; the OpenAI routes are under /v1"
        route = quoted(f"{http.method} {http.url.path}")
        refusal = Refusal(error.status_code, f"{error.detail}: {route}{hint}")
        return as_json(refusal.body, refusal.status, error.headers)
    assert isinstance(error, Refusal)
    # Its frames hold the body, in a cycle that only the garbage collector would find.
    error.__traceback__ = error.__cause__ = error.__context__ = None
    return as_json(error.body, error.status, HEADERS.get(error.status))


def as_json(body: Json, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(json.dumps(body), status, headers, "application/json")
