"""`specjax serve`."""

import dataclasses
from typing import Annotated

import typer

from specjax.cli import options as shared
from specjax.errors import SpecjaxError, require_extra
from specjax.fields import check_fields, option, scalar_types


@dataclasses.dataclass(frozen=True)
class Endpoint:
    host: str = "127.0.0.1"
    port: int = option(8000, 0, 65535)
    served_model_name: str | None = None
    max_queue: int = option(256, 0, 2**16)
    max_body_bytes: int = option(2**25, 1)

    def __post_init__(self) -> None:
        check_fields(self)
        if not self.host:
            raise SpecjaxError("host is empty; give 0.0.0.0 to listen on every address")


KEYS = {**shared.KEYS, **scalar_types(Endpoint)}


def serve(
    model: shared.ModelFlag = None,
    host: Annotated[str | None, typer.Option(help="The address to listen on (default 127.0.0.1).")] = None,
    port: Annotated[int | None, typer.Option(help="Default 8000; 0 takes a free one.")] = None,
    api_key: Annotated[
        str | None, typer.Option(metavar="KEY", envvar="SPECJAX_API_KEY", help="What clients must send.")
    ] = None,
    served_model_name: Annotated[
        str | None, typer.Option(metavar="NAME", help="What clients call it (default: as in --model).")
    ] = None,
    config: shared.ConfigFlag = None,
    assignments: shared.SetFlag = None,
    batch_size: Annotated[int | None, typer.Option(help="Requests decoded together (default 8).")] = None,
    method: shared.MethodFlag = None,
    draft_model: shared.DraftModelFlag = None,
    drafter: shared.DrafterFlag = None,
    draft_length: shared.DraftLengthFlag = None,
    dtype: shared.DtypeFlag = None,
    kv_budget: shared.KvBudgetFlag = None,
    tensor_parallel: shared.TensorParallelFlag = None,
) -> None:
    """Serve a model over the OpenAI protocol."""
    flags = {key: value for key, value in locals().items() if key in KEYS}
    require_extra("serve", "fastapi", "prometheus_client", "uvicorn")
    from specjax.serving.server import run
    from specjax.serving.service import Service

    values = shared.gather_values(config, assignments, flags, KEYS)
    options = shared.sort_values(values)
    endpoint = Endpoint(**{key: values[key] for key in scalar_types(Endpoint) if key in values})
    shared.check_method(options, kv_budget)
    if any(value is not None for value in options.hosts.values()):
        raise SpecjaxError("a server runs on one host; leave out coordinator, num_processes and process_id")
    if "logprobs" in options.defaults:
        raise SpecjaxError("logprobs is for each call to ask for; leave it out of the server's settings")
    if api_key is not None and not (api_key.isascii() and api_key.split() == [api_key]):
        raise SpecjaxError("the API key must be ASCII text with no spaces; change it, or leave it out")
    service = Service(
        options.model,
        name=endpoint.served_model_name or options.model,
        max_queue=endpoint.max_queue,
        draft_model=options.draft_model,
        drafter=options.drafter,
        **{"batch_size": shared.DEFAULT_BATCH} | options.settings,
    )
    run(service, endpoint.host, endpoint.port, options.defaults, api_key, endpoint.max_body_bytes)
