"""Record what Transformers' Mamba-2 mixer and the `speculators` package's DFlash compute, in float32.

    pip install -e '.[record]'
    python -m scripts.record_drafters

It rewrites tests/expected/drafters.npz. Nothing here imports specjax.
"""

import importlib
import importlib.metadata
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from speculators import SpeculatorModel, SpeculatorModelConfig
from transformers import AutoModelForCausalLM, Mamba2Config
from transformers.models.mamba2.modeling_mamba2 import Mamba2Mixer

# The tests have no type annotations, so mypy must not follow these.
tiny, drafters = (importlib.import_module(f"tests.{name}") for name in ("tiny", "tiny_drafters"))
EXPECTED = Path(__file__).resolve().parent.parent / "tests" / "expected" / "drafters.npz"
HIDDEN, LENGTH, VOCABULARY = 16, 24, 40


def mamba() -> dict[str, np.ndarray]:
    sizes = {"num_heads": 4, "head_dim": 8, "state_size": 3, "n_groups": 2}
    mixer = Mamba2Mixer(Mamba2Config(hidden_size=HIDDEN, expand=2, chunk_size=4, **sizes), layer_idx=0)
    weights = drafters.random_tensors(drafters.mamba_shapes(HIDDEN))
    mixer.load_state_dict({name: torch.tensor(value) for name, value in weights.items()})
    inputs = np.random.RandomState(0).standard_normal((2, 8, HIDDEN)).astype(np.float32)
    return {"mamba_inputs": inputs, "mamba_outputs": mixer.eval()(torch.tensor(inputs)).numpy()}


def dflash_logits(drafter: Path, target: Path, tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Every anchor that the package draws, and the logits of their blocks."""
    config: Any = SpeculatorModelConfig.from_pretrained(drafter)
    config.transformer_layer_config._attn_implementation = "eager"
    network = SpeculatorModel.from_pretrained(drafter, config=config, dtype=torch.float32).eval()
    ids, model = torch.tensor(tokens)[None], AutoModelForCausalLM.from_pretrained(target, dtype=torch.float32)
    states = model(ids, output_hidden_states=True).hidden_states
    features = torch.cat([states[layer] for layer in config.aux_hidden_state_layer_ids], dim=-1)
    anchorable, size = (torch.arange(len(tokens)) > 0)[None].float(), config.block_size
    _, logits, _, counted, places = network._backbone_forward(
        features, ids, anchorable, states[-1], torch.zeros_like(ids), max_anchors=len(tokens)
    )
    real = counted.reshape(-1, size)[:, 1] > 0
    return places[::size][real].numpy(), logits.reshape(len(real), size, -1)[real, 1:].numpy()


def dflash() -> dict[str, np.ndarray]:
    tokens = np.random.RandomState(0).randint(64, size=LENGTH)
    with tempfile.TemporaryDirectory() as folder:
        target = tiny.write_checkpoint(Path(folder, "target"))
        drafter = drafters.write_drafter(Path(folder, "drafter"), "dflash", target, vocabulary=VOCABULARY)
        anchors, logits = dflash_logits(drafter, target, tokens)
    return {"dflash_tokens": tokens, "dflash_anchors": anchors, "dflash_logits": logits}


if __name__ == "__main__":
    versions = [
        f"{name} {importlib.metadata.version(name)}" for name in ("torch", "transformers", "speculators")
    ]
    with torch.inference_mode():
        recorded: dict[str, Any] = mamba() | dflash()
    np.savez_compressed(EXPECTED, versions=versions, **recorded)
