"""The shapes of trained drafters. They are hashable, and need no Flax."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from specjax.kv.capacity import Compression
from specjax.models.config import ModelConfig
from specjax.utils.errors import SpecjaxError

SUBLAYERS = ("mamba", "attention", "mlp")
SEED_MODES = ("shared", "per_layer", "once")


@dataclass(frozen=True)
class MambaConfig:
    heads: int
    head_dim: int
    state: int
    groups: int
    taps: int = 4
    seed_mode: str = "shared"

    def __post_init__(self) -> None:
        if self.heads % self.groups:
            raise SpecjaxError(f"{self.groups} Mamba groups do not divide {self.heads} heads; change either")

    @property
    def inner(self) -> int:
        return self.heads * self.head_dim


class Sight(NamedTuple):
    """What one attention sub-layer sees."""

    window: int | None  # how many tokens before the anchor
    is_causal: bool  # within the block


class TrainedConfig:
    """What an engine asks of any trained drafter before it has the weights."""

    @property
    def attending(self) -> tuple[ModelConfig, ...]:
        """The shapes that the kernels must serve, besides the frozen models'."""
        return ()

    def checked_drafts(self, asked: int | None) -> int | None:
        return asked


@dataclass(frozen=True)
class BlockConfig(TrainedConfig):
    """A drafter that guesses a whole block in one pass: H-Spec, or DFlash."""

    layers: ModelConfig  # the sizes and RoPE of its sub-layers; `num_layers` counts those of attention
    pattern: tuple[str, ...]
    sights: tuple[Sight, ...]
    block_size: int
    vocabulary: int
    mask_token: int
    fusion_layers: tuple[int, ...]  # the target's layers whose inputs it is given
    kv_layers: tuple[int, ...] | None = None  # the target's layers whose KV it reads; None if it has its own
    mamba: MambaConfig | None = None
    markov_rank: int = 0
    norms_each_feature: bool = False

    def __post_init__(self) -> None:
        if set(self.pattern) - set(SUBLAYERS) or "attention" not in self.pattern or self.pattern[-1] != "mlp":
            raise SpecjaxError(f"the pattern takes {', '.join(SUBLAYERS)}; it needs attention, and ends in mlp")
        if self.mamba is not None and "mamba" not in self.pattern:
            raise SpecjaxError("the pattern needs a mamba sub-layer")
        attending = self.pattern.count("attention")
        if len(self.sights) != attending or len(self.kv_layers or self.sights) != attending:
            raise SpecjaxError(f"the pattern has {attending} attention sub-layers; give a KV layer for each")

    @property
    def method(self) -> Literal["hspec", "dflash"]:
        return "dflash" if self.kv_layers is None else "hspec"

    @property
    def drafts(self) -> int:
        return self.block_size - 1

    @property
    def attending(self) -> tuple[ModelConfig, ...]:
        return (self.layers,)

    def checked_drafts(self, asked: int | None) -> int:
        if asked is not None and asked > self.drafts:
            raise SpecjaxError(f"this drafter's block holds {self.drafts} drafts; lower draft_length to that")
        return self.drafts if asked is None else asked

    def misfit(self, target: ModelConfig) -> str | None:
        """Returns why the drafter's shapes do not fit this target, or None if they do."""
        shared = ["hidden_size", "vocab_size", *["num_kv_heads", "head_dim"] * (self.kv_layers is not None)]
        for size in shared:
            if getattr(self.layers, size) != getattr(target, size):
                return f"its {size} is {getattr(self.layers, size)}, not {getattr(target, size)}"
        if max(self.fusion_layers) > target.num_layers or max(self.kv_layers or [0]) >= target.num_layers:
            return f"it reads layers past the model's {target.num_layers}"
        if self.mask_token >= target.vocab_size or self.vocabulary > target.vocab_size:
            return f"its mask token or its vocabulary is past the model's {target.vocab_size} ids"
        return None


@dataclass(frozen=True)
class MemoryConfig(TrainedConfig):
    """A draft model's compressed memory, and the sizes of the adaptor that writes it."""

    sinks: int
    window: int
    ratio: int
    num_layers: int
    hidden_size: int
    kv_size: int
    has_bias: bool

    @classmethod
    def of(cls, model: ModelConfig, sinks: int, window: int, ratio: int) -> "MemoryConfig":
        kv_size = model.num_kv_heads * model.head_dim
        return cls(sinks, window, ratio, model.num_layers, model.hidden_size, kv_size, model.qkv_bias)

    @property
    def method(self) -> Literal["memory"]:
        return "memory"

    @property
    def compression(self) -> Compression:
        return Compression(self.sinks, self.ratio)

    def misfit(self, model: ModelConfig) -> str | None:
        return None if self == self.of(model, self.sinks, self.window, self.ratio) else "its sizes differ"
