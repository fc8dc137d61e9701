"""A tokenizer.model against the sentencepiece library."""

import json

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from sentencepiece import SentencePieceProcessor
from sentencepiece.sentencepiece_model_pb2 import ModelProto

from specjax.text.stream import TextStream
from specjax.text.tokenizer import check_same_tokens, load_tokenizer
from specjax.utils.errors import SpecjaxError
from tests.text.pieces import SPACES, USER_DEFINED, WORDS, train
from tests.tiny import write_checkpoint

BOS, EOS, START, END = 1, 2, 8, 9  # The last two are the spare pieces.
CHAT_CONFIG = {
    "add_bos_token": True,
    "bos_token": "<s>",
    "added_tokens_decoder": {
        str(token_id): {"content": content, "normalized": False, "special": True}
        for token_id, content in {BOS: "<s>", EOS: "</s>", START: "<|im_start|>", END: "<|im_end|>"}.items()
    },
    "auto_map": {"AutoTokenizer": ["tokenization_internlm2.InternLM2Tokenizer", None]},
    "chat_template": "{{ bos_token }}<|im_start|>user\n{{ messages[0].content }}<|im_end|>\n<|im_start|>",
}
FRAGMENTS = [*WORDS, *SPACES, *USER_DEFINED, *"beltn▁\0", "<ta", " " * 19, "👩‍👩‍👧", "龘"]
texts = st.lists(st.sampled_from(FRAGMENTS) | st.characters(codec="utf-8"), max_size=30).map("".join)


def load(folder, model, **config):
    folder.mkdir(exist_ok=True)
    (folder / "tokenizer.model").write_bytes(model if isinstance(model, bytes) else model.SerializeToString())
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return load_tokenizer(folder)


def library(model):
    return SentencePieceProcessor(model_proto=model.SerializeToString())


def like_llama():
    """Every run of up to 16 spaces is a piece, and they all have the lowest score."""
    model = train(add_dummy_prefix=True, user_defined_symbols=(), allow_whitespace_only_pieces=False)
    for length in (2, 4, 8, 5, 16, 3, 12, 6, 7, 9, 10, 11, 13, 14, 15):
        model.pieces.add(piece="▁" * length, score=-1e9)
    return model


MODELS = {
    "no-prefix": train,
    "like-llama": like_llama,
    "prefix-and-user-defined": lambda: train(add_dummy_prefix=True),
    "pieces-across-words": lambda: train(split_by_whitespace=False, split_by_unicode_script=False),
    "no-byte-fallback": lambda: train(byte_fallback=False),
}


@pytest.fixture(scope="module", params=MODELS)
def pair(request, tmp_path_factory):
    model = MODELS[request.param]()
    return load(tmp_path_factory.mktemp("pieces"), model), library(model)


@settings(max_examples=100)
@given(text=texts)
@example(text="")
@example(text="<tag>")
@example(text="the  then<tag>s <0x41> 龘龘")
def test_ids_and_text_equal_the_librarys(pair, text):
    ours, theirs = pair
    ids = theirs.encode(text)
    assert ours.encode(text) == [BOS, *ids]
    if theirs.unk_id() not in ids:
        stream = TextStream(ours)
        assert "".join([*map(stream.push, ids), stream.flush()]) == ours.decode(ids) == theirs.decode(ids)


def test_a_nul_piece_is_a_piece_like_any_other(tmp_path):
    model = train()
    ids = library(model).encode("blue🦜 the")
    model.pieces[library(model).piece_to_id("🦜")].piece = "\0"
    tokenizer = load(tmp_path, model)
    assert (tokenizer.encode("blue\0 the"), tokenizer.decode(ids)) == ([BOS, *ids], "blue\0 the")


@pytest.mark.parametrize("prefix", [False, True])
def test_chat_tokens_take_the_ids_of_spare_pieces(tmp_path, prefix):
    model = train(add_dummy_prefix=prefix)
    tokenizer, encode = load(tmp_path, model, **CHAT_CONFIG), library(model).encode
    ids = tokenizer.encode_chat([{"role": "user", "content": " 你好 blue"}])
    assert ids == [BOS, START, *encode("user\n 你好 blue"), END, *encode("\n"), START]
    assert tokenizer.decode([*encode("blue"), END, EOS]) == "blue"
    assert START not in tokenizer.encode("[SPARE_0]")


def test_declared_tokens_may_follow_the_pieces(tmp_path):
    model = train(add_dummy_prefix=True)
    size, blue = len(model.pieces), library(model).encode("blue")
    declared = {size: {"content": "<b>", "special": True}, size + 1: {"content": "<img>", "normalized": True}}
    tokenizer = load(tmp_path, model, added_tokens_decoder=declared, bos_token={"content": "<b>"})
    assert tokenizer.encode("blue<img>") == [size, *blue, size + 1]


@pytest.mark.parametrize(
    ("config", "pieces"),
    [
        ({}, "<s> ▁blue </s> ▁blue"),
        ({"add_bos_token": False, "add_eos_token": True}, "▁blue </s> ▁blue"),
        ({"legacy": False}, "<s> ▁blue </s> blue"),
        ({"add_prefix_space": False}, "<s> blue </s> blue"),
    ],
)
def test_the_config_decides_bos_and_leading_spaces(tmp_path, config, pieces):
    model = train(add_dummy_prefix=True)
    ids = load(tmp_path, model, **config).encode("blue</s>blue")
    assert ids == library(model).piece_to_id(pieces.split())


def test_a_model_without_bos_gets_none(tmp_path):
    model = train(bos_id=-1)
    assert load(tmp_path, model).encode("blue") == library(model).encode("blue")


def test_a_target_and_a_draft_are_compared_piece_by_piece(tmp_path):
    chat = load(tmp_path / "chat", train(), **CHAT_CONFIG)
    check_same_tokens(chat, load(tmp_path / "base", train()))
    with pytest.raises(SpecjaxError, match="tokenizers differ"):
        check_same_tokens(chat, load(tmp_path / "other", MODELS["pieces-across-words"]()))


def test_a_tokenizer_json_wins(tmp_path):
    assert load(write_checkpoint(tmp_path), b"unread").encode("abc") == [0, 1, 2]


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"trainer_spec": {"model_type": "UNIGRAM"}}, "model_type UNIGRAM"),
        ({"trainer_spec": {"treat_whitespace_as_suffix": True}}, "treat_whitespace_as_suffix"),
        ({"normalizer_spec": {"name": "nfkc", "precompiled_charsmap": b"1"}}, "normalization rule 'nfkc'"),
        ({"normalizer_spec": {"remove_extra_whitespaces": True}}, "remove_extra_whitespaces"),
        ({"normalizer_spec": {"escape_whitespaces": False}}, "escape_whitespaces"),
        ({"denormalizer_spec": {"precompiled_charsmap": b"1"}}, "denormalization"),
        ({"pieces": [{"piece": "bb", "type": "UNUSED"}]}, "UNUSED piece 'bb'"),
        ({"pieces": [{"piece": "b"}]}, "repeated"),
        ({"pieces": [{"piece": ""}]}, "empty"),
        ({"pieces": [{"piece": "<?>", "type": "UNKNOWN"}]}, "one unknown piece"),
    ],
)
def test_what_cannot_be_converted_is_refused_by_name(tmp_path, change, named):
    model = train()
    model.MergeFrom(ModelProto(**change))
    with pytest.raises(SpecjaxError, match=rf"tokenizer\.model .*{named}"):
        load(tmp_path, model)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "ends before its settings"),
        (lambda data: ModelProto(pieces=train().pieces).SerializeToString(), "ends before its settings"),
        (lambda data: data[:-3], "not a valid SentencePiece model"),
        (lambda data: data.replace(b"<tag>s", b"<tag>\xff"), "not a valid SentencePiece model"),
        (lambda data: data.replace(b"<0x41>", b"<0y41>"), "byte_fallback lacks"),
        (lambda data: b"IQ== 0\nIg== 1\n", "not a valid SentencePiece model"),  # Llama 3's tiktoken file
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, damage, message):
    with pytest.raises(SpecjaxError, match=rf"tokenizer\.model .*{message}"):
        load(tmp_path, damage(train().SerializeToString()))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"added_tokens_decoder": {START: {"content": "<s>"}}}, "'<s>' has the ids 1 and 8"),
        ({"added_tokens_decoder": {START: {"content": ""}}}, "cannot have id 8"),
        ({"added_tokens_decoder": {-1: {"content": "<x>"}}}, "cannot have id -1"),
        ({"added_tokens_decoder": ["<x>"]}, "added_tokens_decoder"),
        ({"add_bos_token": True, "bos_token": "<go>"}, "has no '<go>'"),
        ({"add_bos_token": "yes"}, "add_bos_token"),
    ],
)
def test_a_config_that_does_not_fit_the_model_is_refused(tmp_path, config, message):
    with pytest.raises(SpecjaxError, match=message):
        load(tmp_path, train(), **config)


def test_a_token_listed_only_in_the_older_file_is_refused(tmp_path):
    (tmp_path / "added_tokens.json").write_text(json.dumps({"<|im_end|>": END}))
    assert load(tmp_path, train(), **CHAT_CONFIG).encode("<|im_end|>") == [BOS, END]
    with pytest.raises(SpecjaxError, match=r"im_end.* added_tokens\.json"):
        load(tmp_path, train())
