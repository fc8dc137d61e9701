"""What Transformers computes in float32, as recorded by scripts/record_expectations.py.

`smallest_lead` is the least that a greedy token led the runner-up by. A test that misses a continuation
whose lead is far above rounding has found a bug.
"""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np

_FOLDER = Path(__file__).parent


@dataclass(frozen=True)
class TinyCase:
    checkpoint: dict  # Rebuild it with `write_checkpoint(folder, **checkpoint)`.
    prompt_ids: list[int]
    logits: np.ndarray  # [prompt, vocabulary], before any penalty.
    repetition_penalty: float
    greedy_ids: list[int]
    smallest_lead: float


@dataclass(frozen=True)
class Chat:
    messages: list[dict]
    prompt_ids: list[int]
    greedy_ids: list[int]  # At most 32, with the end-of-sequence token if one came.
    text: str
    smallest_lead: float


@dataclass(frozen=True)
class RealCase:
    prompt_ids: list[int]
    top_ids: np.ndarray  # [prompt, 5], best first.
    top_logits: np.ndarray
    chats: dict[str, Chat]


def _cases(name: str) -> dict:
    return json.loads((_FOLDER / f"{name}.json").read_text())["cases"]


def _real_case(prompt_ids, top_ids, top_logits, chats) -> RealCase:
    chats = {label: Chat(**chat) for label, chat in chats.items()}
    return RealCase(prompt_ids, np.array(top_ids), np.array(top_logits, np.float32), chats)


with np.load(_FOLDER / "tiny_logits.npz") as _logits:
    TINY = {name: TinyCase(logits=_logits[name], **case) for name, case in _cases("tiny").items()}
with np.load(_FOLDER / "drafters.npz") as _recorded:  # by scripts/record_drafters.py
    DRAFTERS = dict(_recorded)
SMOLLM2 = {hub_id: _real_case(**case) for hub_id, case in _cases("smollm2").items()}
SMOLLM3 = _cases("smollm3")
DYNAMIC_ROPE = _cases("dynamic_rope")
LONG_TEXTS = _cases("long_texts")
SMOLLM2_TEXT = _cases("text")
