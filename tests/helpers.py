import random
import shutil

import jax
import jax.numpy as jnp
import numpy as np
from safetensors.numpy import load_file, save_file

import specjax
from specjax.calibration.results import Calibration, Retrieval
from specjax.core.costs import Work
from specjax.core.part import Needs
from specjax.drafters import EagleDrafter
from specjax.kv.paged import PagedKV
from specjax.kv.tables import PageTable
from specjax.models.token_batch import TokenBatch
from specjax.models.transformer import unembed
from specjax.utils.structs import part

SMALL, MEDIUM = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
DECODERS = {
    "plain": specjax.Decoder(),
    "ngram": specjax.Decoder(specjax.NgramDrafter(min_match=1)),
    "draft": specjax.Decoder(specjax.ModelDrafter()),
}
TRAINED = {
    "hspec": specjax.HybridDrafter(),
    "dflash": specjax.BlockDrafter(),
    "memory": specjax.MemoryDrafter(),
}
WITH_RELEASED = TRAINED | {"eagle3": EagleDrafter()}  # `specjax train` makes only the others.
SMALL_PAGES = {"dtype": "float32", "page_size": 4, "prefill_chunk": 8}
REPETITIVE = [1, 2, 3, 4, 5, 1, 2, 3, 4, 5, 1, 2]

generate = jax.jit(specjax.generate, static_argnames="max_tokens")
prefill = jax.jit(specjax.prefill, static_argnames="max_tokens")
step = jax.jit(specjax.step)


@part
class ScriptDrafter(specjax.Drafter):
    """Proposes from a token buffer in `params.drafter`, by position."""

    def propose(self, params, state, wanted, width):
        positions = state.lengths[:, None] + jnp.arange(width)[None]
        return state, specjax.Proposal(jnp.take_along_axis(params.drafter, positions, 1, mode="clip"), wanted)


class Cheap:
    """Tells a controller that drafts are cheap, as they are only on a long context. Its pages are tiny too."""

    @property
    def needs(self):
        return super().needs | Needs(page_size=2)

    def drafting_work(self, params, lengths):
        return Work(passes=0.1), Work()


@part
class CheapTokens(Cheap, specjax.TopTokenDrafter):
    pass


@part
class CheapPages(Cheap, specjax.TopPageDrafter):
    pass


def sparse_decoders(budget):
    return {
        "window": specjax.Decoder(specjax.WindowDrafter(budget)),
        "sparsespec-l": specjax.Decoder(CheapTokens(budget), specjax.EntropyLength(12)),
        "aspire": specjax.Decoder(CheapPages(budget), specjax.AcceptanceLength(12)),
    }


def pad(prompts, width=None):
    ids = np.full((len(prompts), width or max(map(len, prompts))), 7, np.int32)
    for row, prompt in zip(ids, prompts, strict=True):
        row[: len(prompt)] = prompt
    return ids, np.array([len(prompt) for prompt in prompts], np.int32)


def outputs(generation):
    tokens, lengths = jax.device_get((generation.tokens, generation.lengths))
    return [row[:length].tolist() for row, length in zip(tokens, lengths, strict=True)]


def run(method, params, prompts, max_tokens, width=None, **sampling):
    decoder = DECODERS.get(method, method)
    return generate(decoder, params, *pad(prompts, width), specjax.Sampling(**sampling), max_tokens=max_tokens)


@jax.jit(static_argnames="chunk")
def all_logits(model, ids, chunk=None):
    """Logits at every position of `ids` [batch, length], computed `chunk` positions at a time."""
    batch, length = ids.shape
    chunk = chunk or length
    table = jnp.arange(batch * -(-length // 16)).reshape(batch, -1)

    def one_chunk(kv, start):
        tokens = jax.lax.dynamic_slice_in_dim(ids, start, chunk, axis=1)
        inputs = TokenBatch.of(tokens, *(jnp.full(batch, each) for each in (start, chunk, length)))
        kv, outputs = kv.extend(model, PageTable.of(table), inputs)
        return kv, inputs.unpack(unembed(model, outputs.hidden, inputs.live))

    kv = PagedKV.allocate(model, table.size, 16)
    return (
        jax.lax.scan(one_chunk, kv, jnp.arange(0, length, chunk))[1].swapaxes(0, 1).reshape(batch, length, -1)
    )


@jax.jit
def next_logits(decoder, params, prompts, lengths):
    """The logits of a round of 4 drafts, after a prefill into the decoder's store."""
    state = specjax.prefill(decoder, params, prompts, lengths, max_tokens=8)
    inputs = state.inputs(state.cached, jnp.full_like(lengths, 5), 5)
    outputs = state.kv.extend(params.target, state.page_tables.target, inputs)[1]
    return unembed(params.target, outputs.hidden, inputs.live)


def ids(tokens, **options):
    return specjax.Request(prompt_token_ids=tokens, **options)


def traffic(count, seed, **options):
    draw = random.Random(seed)
    prompts = ([draw.randrange(62) for _ in range(draw.randint(1, 40))] for _ in range(count))
    return [ids(prompt, max_tokens=draw.randint(1, 24), **options) for prompt in prompts]


def tokens(completions):
    return [completion.token_ids for completion in completions]


def counts(completions):
    return [(each.token_ids, each.stats.accepted, each.stats.kv_bytes_read) for each in completions]


def sparse_requests(max_tokens):
    """The first is past the budget of `sparse_settings`."""
    return [ids([7 * at % 61 for at in range(length)], max_tokens=max_tokens) for length in (70, 3)]


def sparse_settings(folder):
    """They leave nothing to calibrate."""
    heads = Retrieval(target_heads=[(0, 0), (1, 3)], draft_heads=[(0, 2)])
    (folder / "heads.json").write_text(
        Calibration(costs=specjax.Costs(), retrieval=heads, refresh_layer=0).to_json()
    )
    return {"calibration": folder / "heads.json", "kv_budget": 24, "draft_length": 2, "batch_size": 2}


def damaged_checkpoint(source, folder, name, where, value=np.nan):
    """A copy of `source`, with `value` in a part of one tensor."""
    file = shutil.copytree(source, folder / "damaged") / "model.safetensors"
    tensors = load_file(file)
    tensors[name][where] = value
    save_file(tensors, file)
    return file.parent


def all_free(engine):
    stats = engine.core.stats()
    return not stats.running and not any(stats.taken)
