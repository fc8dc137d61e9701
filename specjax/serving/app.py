"""The HTTP routes of the OpenAI protocol."""

import asyncio
import importlib.metadata
import json
import time
from collections.abc import AsyncIterator, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import fastapi
import prometheus_client
from fastapi.responses import Response, StreamingResponse
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from specjax.engine import Engine
from specjax.serving import tokenizing
from specjax.serving.access import Access
from specjax.serving.body import parse_body, read_body
from specjax.serving.chat import ChatFormat
from specjax.serving.formats import REASONING_FORMATS, TOOL_FORMATS, tool_format_of
from specjax.serving.logprobs import Json
from specjax.serving.preparation import Prepared, prepare
from specjax.serving.protocol import bad_request, read_call
from specjax.serving.refusal import Refusal
from specjax.serving.replies import Reply
from specjax.serving.request_log import RequestLog
from specjax.serving.service import Service, Submission
from specjax.utils.errors import SpecjaxError, quoted

T = TypeVar("T")
LARGE_BODY = 2**20  # bytes
HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


def make_app(service: Service, defaults: Mapping[str, Any], access: Access) -> ASGIApp:
    """Builds the ASGI app. `defaults` are request options, for calls that leave them out."""
    watchers = set[asyncio.Task[None]]()  # The loop itself holds tasks only weakly.
    # Large bodies take turns, so that their memory does not add up and small ones never wait for a thread.
    one_at_a_time = ThreadPoolExecutor(1, "specjax-large-bodies")
    card = {"id": service.name, "object": "model", "created": int(time.time()), "owned_by": "specjax"}
    card["max_model_len"] = service.context
    endpoint, tokenizer = access.endpoint, service.tokenizer
    tools = TOOL_FORMATS.get(endpoint.tool_call_parser or "") or tool_format_of(tokenizer.chat_template.source)
    chat = ChatFormat(tokenizer, tools, REASONING_FORMATS.get(endpoint.reasoning_parser or ""))

    async def authorize(http: fastapi.Request) -> None:
        http.state.caller = access.caller(http.headers)

    def check_model(name: str | None) -> None:
        if name not in (None, "", service.name):
            raise Refusal(404, f"this server has only the model {service.name!r}", "model", "model_not_found")

    async def with_body(http: fastapi.Request, is_chat: bool, use: Callable[[Json], T]) -> tuple[T, float]:
        """Parses and uses the body off the event loop. Also returns when it had arrived."""
        data, arrival = await read_body(http, endpoint.max_body_bytes), time.perf_counter()
        threads, loop = one_at_a_time if len(data) > LARGE_BODY else None, asyncio.get_running_loop()
        return await loop.run_in_executor(
            threads, lambda: use(parse_body(data, is_chat, service.context))
        ), arrival

    async def answer(http: fastapi.Request, is_chat: bool) -> Response:
        def prepared(body: Json) -> Prepared:
            call = read_call(body, is_chat, defaults, service.context, http.state.caller)
            check_model(call.envelope.model)
            service.require_room(len(call.prompts) * call.envelope.n)  # Before the work of tokenizing.
            return prepare(call, service.engine, chat)

        (call, requests, layout), arrival = await with_body(http, is_chat, prepared)
        submission = service.submit(requests, arrival)
        watchers.add(watcher := asyncio.create_task(cancel_on_disconnect(http, submission)))
        watcher.add_done_callback(watchers.discard)
        reply = Reply(call, submission.states, service, layout)
        http.state.answer = reply.id, submission.states
        if call.envelope.stream:
            headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
            return StreamingResponse(events(submission, reply), headers=headers, media_type="text/event-stream")
        updates = [update async for updates, _ in submission.batches() for update in updates]
        # A long prompt's scores take seconds to write out.
        is_long = any(request.prompt_logprobs is not None for request, _ in requests)
        return (
            await asyncio.to_thread(lambda: as_json(reply.whole(updates)))
            if is_long
            else as_json(reply.whole(updates))
        )

    async def with_tokenizer(
        http: fastapi.Request, use: Callable[[Json, Engine, Mapping[str, Any]], Json]
    ) -> Response:
        def answered(body: Json) -> Response:
            check_model(body.get("model"))
            try:
                return as_json(use(body, service.engine, defaults))
            except SpecjaxError as error:
                raise bad_request(error) from error

        return (await with_body(http, True, answered))[0]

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

    @app.post("/tokenize", dependencies=v1.dependencies)
    async def tokenize(http: fastapi.Request) -> Response:
        return await with_tokenizer(http, tokenizing.tokenize)

    @app.post("/detokenize", dependencies=v1.dependencies)
    async def detokenize(http: fastapi.Request) -> Response:
        return await with_tokenizer(http, tokenizing.detokenize)

    @app.get("/tokenizer_info", dependencies=v1.dependencies)
    async def tokenizer_info() -> Response:
        return as_json(tokenizing.tokenizer_info(service.engine))

    @app.get("/version")
    async def version() -> Response:
        return as_json({"version": importlib.metadata.version("specjax")})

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
    shared = CORSMiddleware(app, endpoint.allowed_origins, allow_methods=["GET", "POST"], allow_headers=["*"])
    return RequestLog(guarded(shared, access)) if endpoint.log_requests else guarded(shared, access)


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
