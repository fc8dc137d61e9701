"""What scripts/compile_check.py compiles. Every case runs a batch of 4 at a context of 32,768."""

from typing import NamedTuple

BATCH, CONTEXT = 4, 32768
GIB = 2**30
FEW_LAYERS = 2  # of each model, without --full


class Case(NamedTuple):
    target: str
    drafter: str
    topology: str  # "h100:1", or a TPU topology
    memory: float  # the bytes that one device offers to programs
    streaming_checks: bool = False  # whether to compile the other programs of streamed history too
    methods: tuple[str, ...] = ()  # Without --full only these are compiled, if any are named.
    is_brief: bool = False  # It has only those rounds and one prefill, even with --full.


CASES = {
    "8b-h100": Case(
        "Qwen3-8B",
        "Qwen3-0.6B",
        "h100:1",
        80e9,
        streaming_checks=True,
        # The other methods are parts of these, or are among the streamed programs.
        methods=(
            "specstream",
            "sparsespec-l",
            "aspire",
            "dustin",
            "hspec",
            "dflash",
            "eagle3",
            "memory",
            "self",
            "auto",
        ),
    ),
    "8b-tpu-lowered": Case("Qwen3-8B", "Qwen3-0.6B", "lowered:1", 0),
    "30b-a3b-h100": Case("Qwen3-30B-A3B", "Qwen3-0.6B", "h100:1", 80e9, methods=("ngram",), is_brief=True),
    "30b-a3b-tpu-lowered": Case(
        "Qwen3-30B-A3B", "Qwen3-0.6B", "lowered:1", 0, methods=("ngram",), is_brief=True
    ),
    "8b-v5e": Case(
        "Qwen3-8B",
        "Qwen3-0.6B",
        "v5e:2x2",
        15.75 * GIB,
        streaming_checks=True,
        methods=("specstream", "sparsespec-l", "aspire", "dustin", "self"),
    ),
    "8b-v6e": Case("Qwen3-8B", "Qwen3-0.6B", "v6e:2x2", 31.25 * GIB),
    # The drafter has 2 KV heads, and heads of 64.
    "72b-v6e": Case("Qwen2.5-72B", "Qwen2.5-0.5B", "v6e:2x4", 31.25 * GIB),
    # Both models have heads of 64.
    "360m-h100": Case("SmolLM2-360M", "SmolLM2-135M", "h100:1", 80e9),
    "360m-v5e": Case("SmolLM2-360M", "SmolLM2-135M", "v5e:1", 15.75 * GIB, methods=("specstream", "dustin")),
}
# One step of each paper-scale recipe, with the model and the optimiser whole on every device.
TRAINING = {
    "train-h100": ("h100:1", 80e9),
    "train-tpu-lowered": ("lowered:1", 0),
    "train-v5p": ("v5p:2x2x1", 95 * GIB),
}
ONLY_IN_FULL = "8b-v6e", "72b-v6e", "360m-h100", "train-v5p"
RECIPE_FILES = {
    "hspec": "hspec-qwen3-8b.yaml",
    "dflash": "dflash-qwen3-8b.yaml",
    "memory": "memory-llama-3.1.yaml",
}


def needs_libtpu(name: str) -> bool:
    return (TRAINING[name][0] if name in TRAINING else CASES[name].topology).startswith("v")
