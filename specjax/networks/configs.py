"""The shapes of trained drafters. They are hashable, and need no Flax."""

from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

from specjax.kv.capacity import Compression
from specjax.models.config import ModelConfig
from specjax.models.rope import LongScaling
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
    slides: bool = False  # The window ends at each row of the block instead, and counts that row.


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
    shares_head: bool = False  # It drafts with the target's own head, whose logits the last two fields change.
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    logit_cap: float | None = None
    trains_confidence: bool = False  # Decoding never reads that head.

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

    def feature_layers(self, target: ModelConfig) -> tuple[int, ...]:
        return self.fusion_layers

    def checked_drafts(self, asked: int | None) -> int:
        if asked is not None and asked > self.drafts:
            raise SpecjaxError(f"this drafter's block holds {self.drafts} drafts; lower draft_length to that")
        return self.drafts if asked is None else asked

    def misfit(self, target: ModelConfig) -> str | None:
        """Returns why the drafter's shapes do not fit this target, or None if they do."""
        if self.kv_layers is not None and target.window:
            return "H-Spec reads the model's KV, and cannot keep to its sliding window"
        if self.kv_layers is not None and not target.rope.suits_drafters:
            return "H-Spec rotates its queries, and has neither the model's LongRoPE nor its partial RoPE"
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
class EagleConfig(TrainedConfig):
    """EAGLE-3. The names of its flags are those of the `speculators` library."""

    layers: ModelConfig  # the sizes and RoPE of its one layer
    vocabulary: int
    target_hidden_size: int
    fusion_layers: tuple[int, ...] | None = (
        None  # the target's layers whose inputs it is given, if not the usual
    )
    window: int | None = None  # how many positions it sees before a round's first
    has_embedding: bool = False  # Without one it uses the target's. Only the weights tell.
    norm_before_fc: bool = False
    norms_each_feature: bool = False
    norm_before_residual: bool = False
    norm_output: bool = False  # The next step gets the output of the final norm, and not its input.

    @property
    def method(self) -> Literal["eagle3"]:
        return "eagle3"

    @property
    def attending(self) -> tuple[ModelConfig, ...]:
        return (self.layers,)

    @property
    def sights(self) -> tuple[Sight, ...]:
        return (Sight(self.window, is_causal=True),)

    @property
    def feature_count(self) -> int:
        return 3 if self.fusion_layers is None else len(self.fusion_layers)

    @property
    def weights_in_a_step(self) -> int:
        """The size of the matrices that each draft reads."""
        layer = self.layers
        attention = (3 * layer.num_heads + 4 * layer.num_kv_heads) * layer.head_dim
        return layer.hidden_size * (attention + 3 * layer.intermediate_size + self.vocabulary)

    def feature_layers(self, target: ModelConfig) -> tuple[int, ...]:
        return self.fusion_layers or (2, target.num_layers // 2, target.num_layers - 3)

    def misfit(self, target: ModelConfig) -> str | None:
        """Returns why the drafter's shapes do not fit this target, or None if they do."""
        if self.target_hidden_size != target.hidden_size:
            return f"it reads a hidden_size of {self.target_hidden_size}, not {target.hidden_size}"
        if self.layers.vocab_size != target.vocab_size:
            return f"its vocab_size is {self.layers.vocab_size}, not {target.vocab_size}"
        if self.vocabulary > target.vocab_size:
            return f"its vocabulary is past the model's {target.vocab_size} ids"
        layers = self.feature_layers(target)
        if min(layers) < 0 or max(layers) > target.num_layers:
            return f"it reads layers {list(layers)}, and the model has {target.num_layers}"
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
        if model.window:
            return "the model has a sliding window, and slots stand for tokens beyond it"
        if isinstance(model.rope.scaling, LongScaling):
            return "the model has LongRoPE, whose keys change as a text grows"
        return None if self == self.of(model, self.sinks, self.window, self.ratio) else "its sizes differ"


DrafterConfig: TypeAlias = BlockConfig | EagleConfig | MemoryConfig
