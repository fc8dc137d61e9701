"""Small SentencePiece models, trained by the library itself."""

import functools
import io
import random

import sentencepiece
from sentencepiece.sentencepiece_model_pb2 import ModelProto

WORDS = [
    "blue",
    "green",
    "between",
    "the",
    "then",
    "eee",
    "2024",
    "été",
    "你好",
    "世界",
    "好人",
    "🦜",
    "<",
    ">",
]
SPACES = [" ", " ", "  ", "     ", "\t", ""]
USER_DEFINED = ("<tag>", "<tag>s", "(a|b)*", "\n", "▁the▁", "[SPARE_0]", "[SPARE_1]")


def train(**options) -> ModelProto:
    """A copy that the caller may change. Like InternLM2's, it is BPE with byte fallback and spare pieces."""
    return ModelProto.FromString(_train(**options))


@functools.cache
def _train(**options) -> bytes:
    rng, model = random.Random(0), io.BytesIO()
    lines = ["".join(rng.choice(WORDS) + rng.choice(SPACES) for _ in range(12)) for _ in range(200)]
    defaults = {
        "model_type": "bpe",
        "vocab_size": 400,
        "hard_vocab_limit": False,
        "byte_fallback": True,
        "normalization_rule_name": "identity",
        "add_dummy_prefix": False,
        "remove_extra_whitespaces": False,
        "allow_whitespace_only_pieces": True,
        "user_defined_symbols": USER_DEFINED,
    }
    options = {
        key: list(value) if isinstance(value, tuple) else value for key, value in (defaults | options).items()
    }
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines), model_writer=model, num_threads=1, minloglevel=2, **options
    )
    return model.getvalue()
