"""Records the log-probabilities that Transformers gives, in float32, to the continuations in tests/expected/.

    pip install -e '.[record]'
    python -m scripts.record_logprobs

Run it after scripts/record_expectations.py. Nothing here imports specjax.
"""

import tempfile
from typing import Any

import torch

from scripts.record_expectations import SMOLLM2, load_model, logits_of, save
from tests.expected import SMOLLM2 as REAL
from tests.expected import TINY
from tests.tiny import write_checkpoint


def logprobs_of(model: Any, case: Any) -> list[float]:
    """Scores the whole text in one pass, as a trainer would."""
    logits = logits_of(model, case.prompt_ids + case.greedy_ids)[len(case.prompt_ids) - 1 : -1]
    own = logits.log_softmax(-1).gather(1, torch.tensor(case.greedy_ids)[:, None])[:, 0]
    return own.double().round(decimals=6).tolist()


def main() -> None:
    name = "llama-repetition-penalty"  # Its tokens are not always the likeliest.
    with tempfile.TemporaryDirectory() as folder, torch.inference_mode():
        tiny = logprobs_of(load_model(write_checkpoint(folder, **TINY[name].checkpoint)), TINY[name])
        model = load_model(SMOLLM2[0])
        real = {label: logprobs_of(model, chat) for label, chat in REAL[SMOLLM2[0]].chats.items()}
    save("logprobs", {name: tiny, SMOLLM2[0]: real})


if __name__ == "__main__":
    main()
