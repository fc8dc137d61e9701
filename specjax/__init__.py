"""Speculative decoding for long-context LLMs, in JAX. Only the names in `__all__` are public."""

from specjax.attention.sparse import SparseVerifier
from specjax.costs import Costs, expected_speedup
from specjax.decoder import Decoder, Drafter
from specjax.drafters import (
    BlockDrafter,
    HybridDrafter,
    MemoryDrafter,
    ModelDrafter,
    NgramDrafter,
    OneOf,
    RunAhead,
    TopPageDrafter,
    TopTokenDrafter,
    WindowDrafter,
)
from specjax.engine import Completion, Engine, Logprob, Request, Stats, Update
from specjax.errors import SpecjaxError
from specjax.generation import Generation, generate, prefill
from specjax.kv.placement import Capacity
from specjax.kv.streamed import StreamedKV
from specjax.models.load import load_model
from specjax.models.transformer import Model
from specjax.networks.folder import load_drafter
from specjax.rounds import draft, step, verify
from specjax.sampling import Sampling
from specjax.schedules import AcceptanceLength, EntropyLength, FixedLength
from specjax.schedules.auto import AutoLength
from specjax.state import Info, Params, Proposal, Span, State
from specjax.text.tokenizer import Tokenizer, load_tokenizer

__all__ = [
    "AcceptanceLength",
    "AutoLength",
    "BlockDrafter",
    "Capacity",
    "Completion",
    "Costs",
    "Decoder",
    "Drafter",
    "Engine",
    "EntropyLength",
    "FixedLength",
    "Generation",
    "HybridDrafter",
    "Info",
    "Logprob",
    "MemoryDrafter",
    "Model",
    "ModelDrafter",
    "NgramDrafter",
    "OneOf",
    "Params",
    "Proposal",
    "Request",
    "RunAhead",
    "Sampling",
    "Span",
    "SparseVerifier",
    "SpecjaxError",
    "State",
    "Stats",
    "StreamedKV",
    "Tokenizer",
    "TopPageDrafter",
    "TopTokenDrafter",
    "Update",
    "WindowDrafter",
    "draft",
    "expected_speedup",
    "generate",
    "load_drafter",
    "load_model",
    "load_tokenizer",
    "prefill",
    "step",
    "verify",
]
