"""`specjax serve`."""

import os
from typing import Annotated

import typer

from specjax.cli import options as shared
from specjax.engine import Engine
from specjax.serving.endpoint import Endpoint
from specjax.serving.formats import REASONING_FORMATS, TOOL_FORMATS
from specjax.utils.errors import SpecjaxError, require_extra
from specjax.utils.fields import scalar_types

KEY_VARIABLE = "SPECJAX_API_KEY"
KEYS = {**shared.KEYS, **scalar_types(Endpoint)}


def serve(
    name: Annotated[str | None, typer.Argument(metavar="[MODEL]", help="The same as --model.")] = None,
    model: shared.ModelFlag = None,
    host: Annotated[str | None, typer.Option(help="The address to listen on (default 127.0.0.1).")] = None,
    port: Annotated[int | None, typer.Option(help="Default 8000; 0 takes a free one.")] = None,
    api_key: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY", help=f"May repeat. Prefer {KEY_VARIABLE}, since `ps` shows this."),
    ] = None,
    served_model_name: Annotated[
        str | None, typer.Option(metavar="NAME", help="What clients call it (default: as in --model).")
    ] = None,
    tool_call_parser: Annotated[
        str | None, typer.Option(metavar="NAME", help=f"{', '.join(TOOL_FORMATS)}. Default: the template's.")
    ] = None,
    reasoning_parser: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help=f"Keeps reasoning apart from content: {', '.join(REASONING_FORMATS)}."
        ),
    ] = None,
    generation_config: shared.GenerationConfigFlag = None,
    config: shared.ConfigFlag = None,
    assignments: shared.SetFlag = None,
    batch_size: Annotated[int | None, typer.Option(help="Requests decoded together (default 8).")] = None,
    method: shared.MethodFlag = None,
    draft_model: shared.DraftModelFlag = None,
    drafter: shared.DrafterFlag = None,
    draft_length: shared.DraftLengthFlag = None,
    verifier: shared.VerifierFlag = None,
    dtype: shared.DtypeFlag = None,
    kv_dtype: shared.KvDtypeFlag = None,
    kv_budget: shared.KvBudgetFlag = None,
    tensor_parallel: shared.TensorParallelFlag = None,
    prompt_cache: shared.PromptCacheFlag = None,
) -> None:
    """Serve a model over the OpenAI protocol."""
    if name and model:
        raise SpecjaxError("the model is given twice; leave out --model")
    model = name or model
    flags = {key: value for key, value in locals().items() if key in KEYS}
    require_extra("serve", "fastapi", "llguidance", "prometheus_client", "pydantic_core", "uvicorn")
    from specjax.serving.server import run
    from specjax.serving.service import Service

    values = shared.gather_values(config, assignments, flags, KEYS)
    options = shared.sort_values(values)
    endpoint = Endpoint(**{key: values[key] for key in scalar_types(Endpoint) if key in values})
    shared.check_method(options, kv_budget)
    if any(value is not None for value in options.hosts.values()):
        raise SpecjaxError("a server runs on one host; leave out coordinator, num_processes and process_id")
    for key in options.defaults.keys() & {"logprobs", "prompt_logprobs"}:
        raise SpecjaxError(f"{key} is for each call to ask for; leave it out of the server's settings")
    keys = api_keys(api_key)
    options = shared.with_user_code(options, kv_budget)
    settings = {"batch_size": shared.DEFAULT_BATCH} | options.settings
    engine = Engine(
        options.model,
        draft_model=options.draft_model,
        drafter=options.drafter,
        decoder=options.decoder,
        **settings,
    )
    service = Service(engine, name=endpoint.served_model_name or options.model, max_queue=endpoint.max_queue)
    run(service, endpoint, options.defaults, keys)


def api_keys(flags: list[str] | None) -> list[str]:
    """Returns the server's API keys, from the flags or else from the environment.

    An empty variable is refused: it is a secret that failed to load, and must not leave the server open.
    """
    variable = os.environ.get(KEY_VARIABLE)
    if not flags and variable is not None and not variable.strip():
        raise SpecjaxError(f"{KEY_VARIABLE} is set but empty; give it a key, or unset it to ask for none")
    keys = flags or (variable or "").split()
    if not all(key.isascii() and key.split() == [key] for key in keys):
        raise SpecjaxError("an API key must be ASCII text with no spaces; change it, or leave it out")
    return keys
