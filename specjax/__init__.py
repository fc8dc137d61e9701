"""Speculative decoding for long-context LLMs, in JAX. Only the names in `__all__` are public."""

from specjax.auto.one_of import OneOf
from specjax.auto.schedule import AutoLength
from specjax.core.costs import Costs
from specjax.core.decoder import Decoder
from specjax.core.drafter import Drafter
from specjax.core.exporting import call_exported, export
from specjax.core.generate import Generation, generate, prefill
from specjax.core.part import Needs
from specjax.core.schedule import FixedLength, Schedule
from specjax.core.speed import expected_speedup
from specjax.core.state import Info, Params, Proposal, Span, State
from specjax.core.step import draft, step, verify
from specjax.core.verifier import Verifier
from specjax.drafters import (
    BlockDrafter,
    EagleDrafter,
    HybridDrafter,
    MemoryDrafter,
    ModelDrafter,
    NgramDrafter,
    QuantizedDrafter,
    RunAhead,
    SuffixDrafter,
    TopPageDrafter,
    TopTokenDrafter,
    WindowDrafter,
)
from specjax.drafters.vocabulary import with_draft_vocabulary
from specjax.engine import Completion, Engine, Logprob, PromptLogprob, Request, Stats, Update
from specjax.kv.capacity import Capacity
from specjax.kv.streamed import StreamedKV
from specjax.models.load import load_model
from specjax.models.quantize import with_draft_weights
from specjax.models.transformer import Model
from specjax.networks.folder import load_drafter
from specjax.sampling.settings import Sampling
from specjax.schedules import AcceptanceLength, EntropyLength, LookupLength, StreamedLength
from specjax.text.tokenizer import Tokenizer, load_tokenizer
from specjax.utils.errors import SpecjaxError
from specjax.verifiers.sparse import SparseVerifier

__all__ = [
    "AcceptanceLength",
    "AutoLength",
    "BlockDrafter",
    "Capacity",
    "Completion",
    "Costs",
    "Decoder",
    "Drafter",
    "EagleDrafter",
    "Engine",
    "EntropyLength",
    "FixedLength",
    "Generation",
    "HybridDrafter",
    "Info",
    "Logprob",
    "LookupLength",
    "MemoryDrafter",
    "Model",
    "ModelDrafter",
    "Needs",
    "NgramDrafter",
    "OneOf",
    "Params",
    "PromptLogprob",
    "Proposal",
    "QuantizedDrafter",
    "Request",
    "RunAhead",
    "Sampling",
    "Schedule",
    "Span",
    "SparseVerifier",
    "SpecjaxError",
    "State",
    "Stats",
    "StreamedKV",
    "StreamedLength",
    "SuffixDrafter",
    "Tokenizer",
    "TopPageDrafter",
    "TopTokenDrafter",
    "Update",
    "Verifier",
    "WindowDrafter",
    "call_exported",
    "draft",
    "expected_speedup",
    "export",
    "generate",
    "load_drafter",
    "load_model",
    "load_tokenizer",
    "prefill",
    "step",
    "verify",
    "with_draft_vocabulary",
    "with_draft_weights",
]
