"""The token that a model's tokenizer names as the end. Fine-tunes often leave it out of their config."""

from collections.abc import Iterator

from specjax.models.hub import ModelFiles, find_model
from specjax.models.json_files import Json, read_bytes, read_optional_json, section

TOKENIZERS = ("tokenizer.json", "tokenizer.model")
TOKENIZER_CONFIGS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")


def tokenizer_eos_id(files: ModelFiles, known: tuple[int, ...]) -> int | None:
    """Returns the id of `eos_token`, if there is one. `known` are the ids that already end the output."""
    find_model(files.source, "config.json", optional=TOKENIZER_CONFIGS, if_reachable=True)
    config, token_map, added = (read_optional_json(files.folder / name) for name in TOKENIZER_CONFIGS)
    if not (token := _content(config.get("eos_token")) or _content(token_map.get("eos_token"))):
        return None
    entries = section(config, "added_tokens_decoder").items()
    declared = [
        int(key) for key, entry in entries if _content(entry) == token and key.isdecimal() and len(key) <= 10
    ]
    if declared and declared[0] in known:
        return declared[0]  # As in most models, which spares them the reading of a whole vocabulary.
    find_model(
        files.source, *TOKENIZERS, "config.json", if_reachable=True
    )  # A model need not have a tokenizer.
    if files.has("tokenizer.json"):
        candidates = [*_ids_in_json(read_optional_json(files.folder / "tokenizer.json"), token), *declared]
    else:
        candidates = [*declared, added.get(token), _id_in_pieces(files, token)]
    return next((each for each in candidates if type(each) is int), None)


def _content(token: object) -> str | None:
    """Returns a token's text. A config writes it either as a string or as an object that holds one."""
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else None


def _ids_in_json(tokenizer: Json, token: str) -> Iterator[object]:
    added, vocabulary = tokenizer.get("added_tokens"), section(tokenizer, "model").get("vocab")
    if isinstance(added, list):
        yield from (entry.get("id") for entry in added if isinstance(entry, dict) and _content(entry) == token)
    if isinstance(vocabulary, dict):
        yield vocabulary.get(token)


def _id_in_pieces(files: ModelFiles, token: str) -> int | None:
    if not files.has("tokenizer.model"):
        return None
    # Few models need protobuf's import time.
    from google.protobuf.message import DecodeError
    from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

    try:
        pieces = ModelProto.FromString(read_bytes(files.folder / "tokenizer.model")).pieces
    except DecodeError:  # `load_tokenizer` explains it.
        return None
    return next((index for index, entry in enumerate(pieces) if entry.piece == token), None)
