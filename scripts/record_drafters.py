"""Record what Transformers' Mamba-2 mixer, and the makers' own DFlash and EAGLE-3, compute in float32.

    pip install -e '.[record]'
    pip install --no-deps specforge  # It pins a whole serving stack, which its networks do not use.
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
from dflash.model import DFlashDraftModel, extract_context_feature
from safetensors.torch import load_file
from specforge.modeling.draft.llama3_eagle import LlamaForCausalLMEagle3
from speculators import SpeculatorModel, SpeculatorModelConfig
from speculators.convert.eagle.eagle3_converter import Eagle3Converter
from transformers import AutoModelForCausalLM, LlamaConfig, Mamba2Config
from transformers.models.mamba2.modeling_mamba2 import Mamba2Mixer

# The tests have no type annotations, so mypy must not follow these.
tiny, drafters, released = (
    importlib.import_module(f"tests.tiny{name}") for name in ("", "_drafters", "_released")
)
EXPECTED = Path(__file__).resolve().parent.parent / "tests" / "expected" / "drafters.npz"
HIDDEN, VOCABULARY = 16, 40
TOKENS = np.random.RandomState(0).randint(64, size=24)
IDS = torch.tensor(TOKENS)[None]


def mamba() -> dict[str, np.ndarray]:
    sizes = {"num_heads": 4, "head_dim": 8, "state_size": 3, "n_groups": 2}
    mixer = Mamba2Mixer(Mamba2Config(hidden_size=HIDDEN, expand=2, chunk_size=4, **sizes), layer_idx=0)
    weights = drafters.random_tensors(drafters.mamba_shapes(HIDDEN))
    mixer.load_state_dict({name: torch.tensor(value) for name, value in weights.items()})
    inputs = np.random.RandomState(0).standard_normal((2, 8, HIDDEN)).astype(np.float32)
    return {"mamba_inputs": inputs, "mamba_outputs": mixer.eval()(torch.tensor(inputs)).numpy()}


def speculator(drafter: Path) -> Any:
    config: Any = SpeculatorModelConfig.from_pretrained(drafter)
    config.transformer_layer_config._attn_implementation = "eager"
    return SpeculatorModel.from_pretrained(drafter, config=config, dtype=torch.float32).eval()


def run_target(target: Path) -> tuple[Any, list[torch.Tensor]]:
    """The target, and the inputs of its layers."""
    model = AutoModelForCausalLM.from_pretrained(target, dtype=torch.float32)
    return model, model(IDS, output_hidden_states=True).hidden_states


def dflash_logits(drafter: Path, target: Path) -> tuple[np.ndarray, np.ndarray]:
    """Every anchor that the package draws, and the logits of their blocks."""
    network, (_, states) = speculator(drafter), run_target(target)
    features = torch.cat([states[layer] for layer in network.config.aux_hidden_state_layer_ids], dim=-1)
    anchorable, size = (torch.arange(len(TOKENS)) > 0)[None].float(), network.config.block_size
    _, logits, _, counted, places = network._backbone_forward(
        features, IDS, anchorable, states[-1], torch.zeros_like(IDS), max_anchors=len(TOKENS)
    )
    real = counted.reshape(-1, size)[:, 1] > 0
    return places[::size][real].numpy(), logits.reshape(len(real), size, -1)[real, 1:].numpy()


def dflash() -> dict[str, np.ndarray]:
    with tempfile.TemporaryDirectory() as folder:
        target = tiny.write_checkpoint(Path(folder, "target"))
        drafter = drafters.write_drafter(Path(folder, "drafter"), "dflash", target, vocabulary=VOCABULARY)
        anchors, logits = dflash_logits(drafter, target)
    return {"dflash_tokens": TOKENS, "dflash_anchors": anchors, "dflash_logits": logits}


def z_lab_logits(drafter: Path, target: Path) -> torch.Tensor:
    network, (model, states) = DFlashDraftModel.from_pretrained(drafter).eval(), run_target(target)
    features = extract_context_feature(states, network.target_layer_ids)
    scale = network.config.dflash_config.get("input_embedding_scale", 1.0)  # Its decoding loop applies this.

    def block(anchor: int) -> torch.Tensor:
        ids = torch.tensor([[TOKENS[anchor], *[network.mask_token_id] * (network.block_size - 1)]])
        hidden = network(
            position_ids=torch.arange(anchor + network.block_size)[None],
            noise_embedding=model.get_input_embeddings()(ids) * scale,
            target_hidden=features[:, :anchor],
        )
        return network.compute_logits(hidden[0, 1:], model.lm_head)

    return torch.stack([block(anchor) for anchor in released.ANCHORS])


def at_anchors(steps: list[torch.Tensor]) -> torch.Tensor:
    """EAGLE-3 pairs an anchor with the hidden states of the token before it."""
    return torch.stack(steps, dim=2)[0, torch.tensor(released.ANCHORS) - 1]


def speculators_logits(drafter: Path, target: Path) -> torch.Tensor:
    network, (_, states), steps = speculator(drafter), run_target(target), []
    if "embed_tokens.weight" not in load_file(drafter / "model.safetensors"):
        # The package means to take the target's, but under Transformers 5.19 it leaves the table unset.
        network._load_verifier_weights(overwrite_embed_tokens=True)
    features = torch.cat([states[layer] for layer in network.target_layer_ids], dim=-1)
    network.lm_head.register_forward_hook(lambda _, __, logits: steps.append(logits))  # It returns only tokens.
    network(features[:, :-1], IDS[:, 1:], torch.zeros_like(IDS[:, 1:]), ttt_steps=released.STEPS)
    return at_anchors(steps)


def original_logits(drafter: Path, target: Path) -> torch.Tensor:
    converted = drafter.with_name("converted")
    Eagle3Converter().convert(drafter, converted, str(target), validate=False)
    return speculators_logits(converted, target)


def specforge_logits(drafter: Path, target: Path) -> torch.Tensor:
    """Calls the network as SpecForge's trainer does, with one cache for all the steps."""
    network, (_, states) = (
        LlamaForCausalLMEagle3(LlamaConfig.from_pretrained(drafter)).eval(),
        run_target(target),
    )
    network.load_state_dict(load_file(drafter / "model.safetensors"))
    outputs = network.config.eagle_config["eagle_aux_hidden_state_layer_ids"]
    hidden = network.project_hidden_states(torch.cat([states[layer + 1] for layer in outputs], dim=-1))
    positions, steps = torch.arange(len(TOKENS))[None], []
    mask = torch.full((len(TOKENS),) * 2, -torch.inf).triu(1)[None, None]
    cache: list[list[torch.Tensor]] = [[], []]
    for step in range(released.STEPS):
        hidden = network.backbone(network.embed_input_ids(IDS.roll(-1 - step)), hidden, cache, mask, positions)
        steps.append(network.compute_logits(hidden))
    return at_anchors(steps)


REFERENCES = {
    "original": original_logits,
    "specforge": specforge_logits,
    "speculators": speculators_logits,
    "z-lab": z_lab_logits,
}


def released_logits(layout: str, depth: int, options: dict[str, Any]) -> np.ndarray:
    with tempfile.TemporaryDirectory() as folder:
        target = tiny.write_checkpoint(Path(folder, "target"), num_hidden_layers=depth)
        drafter = released.write_released(Path(folder, "drafter"), layout, target, **options)
        return REFERENCES[layout](drafter, target).numpy()


if __name__ == "__main__":
    packages = "torch", "transformers", "speculators", "dflash", "specforge"
    versions = [f"{name} {importlib.metadata.version(name)}" for name in packages]
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        recorded: dict[str, Any] = mamba() | dflash()
        recorded |= {name: released_logits(*case) for name, case in released.RECORDED.items()}
    np.savez_compressed(EXPECTED, versions=versions, **recorded)
