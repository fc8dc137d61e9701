"""Compiles the engine's programs for one case. Run it through scripts/compile_check.py, for libtpu's sake."""

import dataclasses
import itertools
import sys
import time
from collections.abc import Mapping
from typing import Any

import jax

from scripts.common.random_models import (
    BFLOAT16,
    MODELS,
    abstract_on_mesh,
    model_config,
    params_for,
    roomy_plan,
)
from scripts.compilation import hlo, launches
from scripts.compilation.attention import check_attention, selection_faults
from scripts.compilation.cases import BATCH, CASES, CONTEXT, FEW_LAYERS, Case
from scripts.compilation.matmuls import check_matmuls, widens
from scripts.compilation.results import print_result
from scripts.compilation.virtual_devices import Program, VirtualDevices, virtual_devices
from specjax.attention.queries import LayerQueries
from specjax.core.prefill import empty_state
from specjax.engine.presets import PRESETS
from specjax.engine.programs import trace_program
from specjax.engine.reserve import temporary_bytes
from specjax.kv.sizes import bytes_per_token
from specjax.models.parallel import BY_HEAD, REPLICATED, SHARDED, TensorParallel
from specjax.models.transformer import Model

MOST_TEMPORARY = 0.1  # of the whole models' KV
MOST_GROWTH = 0.1  # on the device, when a streamed context grows fourfold
LONG_CHUNK = 8192  # tokens
PREFILLING = "draft", "dflash", "auto", "hspec", "memory", "dustin"  # The others do no more with a prompt.
POOL, HISTORY = 4, 5  # Among the state's arrays, these two kinds are known by their ranks.


@dataclasses.dataclass
class Checker:
    name: str
    case: Case
    devices: VirtualDevices
    models: list[Model]  # the target and the drafter
    failed: bool = False

    def check(self, label: str, program: str, method: str, context: int = CONTEXT, **settings: Any) -> Program:
        """Compiles one of the engine's programs, and prints its row."""
        start, mesh = time.perf_counter(), self.devices.mesh
        models = self.models[: 1 + PRESETS[method].needs.draft_model]
        plan, params = (
            roomy_plan(method, models, context, batch_size=BATCH, **settings),
            params_for(method, models),
        )

        def laid_out(leaf: Any) -> Any:
            if isinstance(leaf, LayerQueries):
                by_head = jax.NamedSharding(mesh, BY_HEAD)
                return jax.tree.map(
                    lambda each: jax.ShapeDtypeStruct(each.shape, each.dtype, sharding=by_head), leaf
                )
            kind = "pinned_host" if leaf.ndim == HISTORY else "device"
            sharding = jax.NamedSharding(mesh, SHARDED if leaf.ndim >= POOL else REPLICATED, memory_kind=kind)
            return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)

        state = jax.eval_shape(empty_state, plan.decoder, params, plan.capacity)
        state = jax.tree.map(laid_out, state, is_leaf=lambda node: isinstance(node, LayerQueries))
        stored = [leaf for leaf in jax.tree.leaves(state) if leaf.dtype == BFLOAT16]
        sizes = {
            rank: [leaf.size // mesh.size for leaf in stored if leaf.ndim == rank] for rank in (POOL, HISTORY)
        }
        usual = min(self.devices.backend.token_budget, plan.capacity.widest) if program == "prefill" else 0
        chunk = settings.get("prefill_chunk", usual)
        if program == "start":
            # The unused weights say which devices it is for.
            traced = jax.jit(empty_state, keep_unused=True).trace(plan.decoder, params, plan.capacity)
        else:
            traced = trace_program(program, plan.decoder, params, state, chunk)
        compiled = self.devices.compile(traced)
        figures = self.devices.figures(compiled) | {"Seconds": f"{time.perf_counter() - start:.0f}"}
        own = self.rounding_faults(params.target, compiled) if method == "self" else {}
        own |= selection_faults(method, compiled) if program == "burst" else {}
        if program == "burst" and compiled.thunks:
            counted = launches.count_round(compiled.thunks)
            figures |= counted.figures
            own |= counted.faults if method == "auto" and not plan.streams_history else {}
        if self.devices.only_lowers:
            self.report(label, figures, {"kernels missing": "tpu_custom_call" not in compiled.text} | own)
            return compiled

        names = (self.case.target, self.case.drafter)[: len(models)]
        whole = [
            bytes_per_token(TensorParallel(MODELS[name], models[0].parallel.mesh), BFLOAT16) for name in names
        ]
        share, history = compiled.temporary / (BATCH * context * sum(whole)), 2 * sum(sizes[HISTORY])
        kernels, overlapped = (
            hlo.count_calls(compiled.text, "attention"),
            hlo.count_overlapped_kernels(compiled.text),
        )
        # Prefill never needs the output of the drafter's last layer.
        layers = sum(model.config.num_layers for model in models) - (program == "prefill")
        in_place = settings.get("zero_copy") == "always" and program == "burst"
        streams = history and program != "start" and not settings.get("full_restore") and not in_place
        if history and self.devices.gpu is not None:
            own |= host_faults(compiled, models[0].config.num_layers * in_place, method, bool(streams))
        pipelines = 2  # A batch has one for cohorts and one for the rest.
        bound = temporary_bytes(plan.decoder, params, plan.capacity, chunk)
        # Only a GPU's reserve rests on this bound alone.
        is_bounded = self.devices.gpu is not None and program != "start"
        figures |= {"Reserve MB": f"{bound / 1e6:.0f}"} if is_bounded else {}
        faults = {
            "outgrows its reserve": is_bounded and compiled.temporary > bound,
            "does not fit": compiled.device > self.case.memory,
            "kernels missing": program != "start" and kernels < layers,
            "too much temporary": share > MOST_TEMPORARY and "prefill_chunk" not in settings,
            # One layer's pool is a few percent of them all, so a copy of it could hide under that limit.
            "copies a pool": hlo.copies_any(compiled.text, sizes[POOL] + sizes[HISTORY]),
            "history is not once on the host": not history <= compiled.host <= 1.01 * history,
            "transfers are not overlapped": streams
            and overlapped < 2 * pipelines * models[0].config.num_layers,
            "overlap where there can be none": overlapped and not streams,
        }
        self.report(label, figures | {"Of the KV": f"{share:.2%}"}, faults | own)
        return compiled

    def rounding_faults(self, model: Model, compiled: Program) -> dict[str, bool]:
        """Checks a round that drafts with the model's rounded copy."""
        config, lowered = model.config, self.devices.only_lowers
        layers = 1 if lowered else config.num_layers  # A lowered program has one function for them all.
        faults = {"matmul kernels missing": hlo.count_calls(compiled.text, "matmul") < 4 * layers + 1}
        # The sampler's temporaries would hide a smaller matrix, or one device's share of this one.
        if self.case.target == "Qwen3-8B" and self.devices.mesh.size == 1:
            weights = config.hidden_size * config.intermediate_size
            faults["widens the weights"] = widens(self.devices, compiled, weights, BFLOAT16.itemsize)
        return faults

    def check_growth(self) -> None:
        """Checks that a longer streamed context takes little more memory, with a drafter that has no KV."""
        weights = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(self.models[0]))
        short, long = (
            self.check(
                f"ngram, streamed, {context // 1024}K", "burst", "ngram", context, offload="always"
            ).device
            - weights // self.devices.mesh.size
            for context in (CONTEXT, 4 * CONTEXT)
        )
        growth = long / short - 1
        self.report(f"KV and temporaries grow {growth:.1%}", {}, {"too much": growth > MOST_GROWTH})

    def check_zero_copy(self) -> None:
        """Checks that rounds read history in place, even one of over 2**31 values."""
        asked: Any = {"offload": "always", "zero_copy": "always"}
        self.check("ngram, zero copy, 256K", "burst", "ngram", 8 * CONTEXT, **asked)
        self.check("sparsespec-l, zero copy", "burst", "sparsespec-l", draft_length=24, **asked)

    def report(self, label: str, figures: Mapping[str, object], faults: Mapping[str, Any]) -> None:
        result = ", ".join(fault for fault, found in faults.items() if found)
        print_result(self.name, label, figures, result or self.devices.verdict)
        self.failed |= bool(result)


def host_faults(program: Program, in_place: int, method: str, streams: bool) -> dict[str, bool]:
    """Checks a GPU's program in which this many layers should read their history where it lies."""
    attending, gathering = (hlo.count_reading_host(program.text, each) for each in ("attention", "gather"))
    fetches = hlo.count_fetches(program.text)
    return {
        f"{attending} kernels attend to the host, not {in_place}": attending != in_place,
        "top blocks are not read from the host": method == "sparsespec-l" and gathering < in_place,
        "history is staged": bool(in_place and fetches),
        "the check sees no staging": streams and not fetches,
        "computes on the host": hlo.computes_on_host(program.text),
    }


def check_case(name: str, layers: int | None) -> bool:
    case = CASES[name]
    devices = virtual_devices(case.topology)
    mesh = devices.mesh
    layouts = (
        TensorParallel(model_config(each, layers), mesh if mesh.size > 1 else None)
        for each in (case.target, case.drafter)
    )
    checker = Checker(
        name, case, devices, [abstract_on_mesh(parallel, devices.backend, mesh) for parallel in layouts]
    )
    for preset in PRESETS.values():
        if (layers or case.is_brief) and preset.name not in (case.methods or PRESETS):
            continue
        settings: Any = {} if preset.offload == "never" else {"offload": "always", "overlap": "always"}
        checker.check(preset.name, "burst", preset.name, self_draft="always", **settings)
    if case.is_brief:
        checker.check("plain, prefill", "prefill", "plain")
        return not checker.failed
    for method in PREFILLING[: None if devices.only_lowers or not layers else 3]:
        checker.check(f"{method}, prefill", "prefill", method, self_draft="always")
    if devices.gpu is not None:  # At the usual chunk, activations are too small a part of the reserve to tell.
        checker.check("plain, long chunks", "prefill", "plain", prefill_chunk=LONG_CHUNK)
    if devices.only_lowers:  # which is far quicker, and shows a second pass over the keys as well
        checker.check("sparsespec-l, streamed", "burst", "sparsespec-l", offload="always")
    if case.streaming_checks and layers:  # More layers would tell nothing more.
        checker.check("plain, streamed, start", "start", "plain", offload="always")
        # A pass this wide stays staged, whatever the setting.
        wide = "never" if devices.gpu is None else "always"
        checker.check(
            "plain, streamed, prefill",
            "prefill",
            "plain",
            offload="always",
            zero_copy=wide,
            prefill_chunk=LONG_CHUNK,
        )
        checker.check("plain, full restore", "burst", "plain", offload="always", full_restore=True)
        checker.check("sparsespec-l, streamed", "burst", "sparsespec-l", offload="always")
        checker.check_growth()
        if devices.gpu is not None:
            checker.check_zero_copy()
    if case.target == "Qwen3-8B":
        for row in itertools.chain(check_matmuls(devices), check_attention(devices)):
            checker.report(*row)
    return not checker.failed


if __name__ == "__main__":
    sys.exit(not check_case(sys.argv[1], None if "--full" in sys.argv else FEW_LAYERS))
