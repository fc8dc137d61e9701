"""Converts a SentencePiece model to a `tokenizers` tokenizer, so that specjax knows only one kind."""

import re
from collections.abc import Mapping
from pathlib import Path

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from specjax.models.json_files import Json, flag
from specjax.text.piece_model import Piece, PieceModel, read_piece_model, unsupported
from specjax.text.template import special_tokens
from specjax.utils.errors import SpecjaxError

_SPACE = "▁"


def convert_piece_model(path: Path, config: Json, declared: Mapping[int, AddedToken]) -> Tokenizer:
    """Reads a SentencePiece model as a `Tokenizer`. `config` is tokenizer_config.json.

    Of the tokens that it declares, those with ids past the model's pieces are left out.
    """
    model = read_piece_model(path)
    added = {
        token_id: AddedToken(piece.text, special=True, normalized=False)
        for token_id, piece in enumerate(model.pieces)
        if piece.kind in ("CONTROL", "UNKNOWN")
    }
    added |= {token_id: token for token_id, token in declared.items() if token_id in range(len(model.pieces))}
    pieces = _renamed(model.pieces, added, path)

    backend = Tokenizer(_bpe(pieces, model.byte_fallback, path))
    user_defined = [
        piece.text for i, piece in enumerate(pieces) if piece.kind == "USER_DEFINED" and i not in added
    ]
    prefix = model.dummy_prefix and flag(config, "add_prefix_space", True)
    if prefix and flag(config, "legacy", True):
        _prefix_every_stretch(backend, user_defined)
    else:
        backend.normalizer = normalizers.Replace(" ", _SPACE)
        backend.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, "first", split=False) if prefix else None
        backend.add_tokens([AddedToken(text, normalized=True) for text in user_defined])
    backend.add_tokens(list(added.values()))
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=1)] if prefix else steps)
    backend.post_processor = _bos(backend, model, config, declared, path)
    return backend


def _renamed(pieces: list[Piece], added: Mapping[int, AddedToken], path: Path) -> list[Piece]:
    """Gives pieces the names of added tokens with their ids. InternLM2's chat tokens replace spare pieces."""
    pieces = list(pieces)
    for token_id, token in added.items():
        pieces[token_id] = pieces[token_id]._replace(text=token.content)
    ids: dict[str, int] = {}
    for token_id, piece in enumerate(pieces):
        if ids.setdefault(piece.text, token_id) != token_id:
            raise SpecjaxError(
                f"With added_tokens_decoder, {piece.text!r} has the ids {ids[piece.text]} and {token_id} in "
                f"{path}; save the tokenizer again."
            )
    return pieces


def _bpe(pieces: list[Piece], byte_fallback: bool, path: Path) -> models.BPE:
    """Derives BPE merges. SentencePiece lists none, but joins the neighbours whose piece scores best."""
    vocabulary = {piece.text: token_id for token_id, piece in enumerate(pieces)}
    mergeable = [piece for piece in pieces if piece.kind in ("NORMAL", "UNUSED")]
    merges = []
    # In a tie it joins the leftmost pair. Llama's runs of spaces tie, and there that means the longest piece.
    for text, _, kind in sorted(mergeable, key=lambda piece: (-piece.score, -len(piece.text))):
        pairs = [
            (text[:i], text[i:])
            for i in range(1, len(text))
            if text[:i] in vocabulary and text[i:] in vocabulary
        ]
        if pairs and kind == "UNUSED":
            raise unsupported(path, f"the UNUSED piece {text!r} in its merges")
        merges += pairs
    unknown = next(piece.text for piece in pieces if piece.kind == "UNKNOWN")
    return models.BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=byte_fallback)


def _prefix_every_stretch(backend: Tokenizer, user_defined: list[str]) -> None:
    """Puts a space before each stretch of text between added tokens, as if SentencePiece were run on each."""
    backend.normalizer = normalizers.Sequence([normalizers.Prepend(_SPACE), normalizers.Replace(" ", _SPACE)])
    if user_defined:
        # As added tokens, these would each start a new stretch. So they are split off, and looked up whole.
        longest_first = "|".join(map(re.escape, sorted(user_defined, key=len, reverse=True)))
        backend.pre_tokenizer = pre_tokenizers.Split(Regex(longest_first), "isolated")
        backend.model.ignore_merges = True


def _bos(
    backend: Tokenizer, model: PieceModel, config: Json, declared: Mapping[int, AddedToken], path: Path
) -> processors.TemplateProcessing:
    name = special_tokens(config).get("bos_token", model.bos_piece)
    declared_ids = {token.content: token_id for token_id, token in declared.items()}
    bos = declared_ids.get(name, backend.token_to_id(name))
    if not flag(config, "add_bos_token", bos is not None):
        return processors.TemplateProcessing(single=["$A"])
    if bos is None:
        raise SpecjaxError(
            f"add_bos_token is set, but {path} has no {name!r}; correct bos_token in tokenizer_config.json."
        )
    return processors.TemplateProcessing(single=["bos", "$A"], special_tokens=[("bos", bos)])
