"""Reads a SentencePiece tokenizer.model, and refuses what specjax cannot convert.

Only the library's schema is used. Its loader refuses a NUL piece, which InternLM2's vocabulary has.
"""

import math
from pathlib import Path
from typing import NamedTuple

from google.protobuf.message import DecodeError
from sentencepiece.sentencepiece_model_pb2 import ModelProto, TrainerSpec  # type: ignore[attr-defined]

from specjax.models.json_files import read_bytes
from specjax.utils.errors import SpecjaxError


class Piece(NamedTuple):
    text: str
    score: float
    kind: str  # NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED or BYTE


class PieceModel(NamedTuple):
    """A BPE model that leaves text as it is, but for writing spaces as ▁."""

    pieces: list[Piece]  # by id
    byte_fallback: bool
    dummy_prefix: bool  # whether a space is put before the text
    bos_piece: str


def read_piece_model(path: Path) -> PieceModel:
    try:
        proto = ModelProto.FromString(read_bytes(path))
        kinds = {number: kind for kind, number in ModelProto.SentencePiece.Type.items()}
        pieces = [Piece(entry.piece, entry.score, kinds[entry.type]) for entry in proto.pieces]
        _check_whole(proto, pieces)
    except (DecodeError, ValueError) as error:
        raise SpecjaxError(
            f"{path} is not a valid SentencePiece model ({error}); download it again."
        ) from error
    if features := _unsupported_features(proto):
        raise unsupported(path, ", ".join(features))
    trainer, normalizer = proto.trainer_spec, proto.normalizer_spec
    return PieceModel(pieces, trainer.byte_fallback, normalizer.add_dummy_prefix, trainer.bos_piece)


def unsupported(path: Path, feature: str) -> SpecjaxError:
    return SpecjaxError(
        f"{path} uses {feature}, which is not supported; convert it to a tokenizer.json with Transformers."
    )


def _check_whole(proto: ModelProto, pieces: list[Piece]) -> None:
    # The settings come last, and a file that is cut off between two fields still parses.
    if not (proto.HasField("trainer_spec") and proto.HasField("normalizer_spec")):
        raise ValueError("it ends before its settings")
    seen = set()
    for token_id, (text, score, _) in enumerate(pieces):
        # protobuf gives bytes for a string that is not UTF-8.
        if not isinstance(text, str) or not text or text in seen or math.isnan(score):
            raise ValueError(f"piece {token_id} is empty, repeated or garbled")
        seen.add(text)
    if sum(piece.kind == "UNKNOWN" for piece in pieces) != 1:
        raise ValueError("it needs exactly one unknown piece")
    if proto.trainer_spec.byte_fallback and not seen >= {f"<0x{byte:02X}>" for byte in range(256)}:
        raise ValueError("byte_fallback lacks some of its 256 pieces")


def _unsupported_features(proto: ModelProto) -> list[str]:
    trainer, normalizer = proto.trainer_spec, proto.normalizer_spec
    features = {
        f"model_type {TrainerSpec.ModelType.Name(trainer.model_type)}": trainer.model_type != TrainerSpec.BPE,
        f"the normalization rule {normalizer.name!r}": normalizer.precompiled_charsmap,
        "a denormalization rule": proto.denormalizer_spec.precompiled_charsmap,
        "remove_extra_whitespaces": normalizer.remove_extra_whitespaces,
        "escape_whitespaces false": not normalizer.escape_whitespaces,
        "treat_whitespace_as_suffix": trainer.treat_whitespace_as_suffix,
    }
    return [feature for feature, is_used in features.items() if is_used]
