import json

import numpy as np
import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

from specjax.models.hub import find_model
from specjax.text import encoding
from specjax.text.tokenizer import check_same_tokens, load_tokenizer
from specjax.utils.errors import SpecjaxError
from tests.expected import SMOLLM2_TEXT
from tests.text.conftest import byte_level, save_and_load, sentencepiece
from tests.tiny import write_checkpoint


def tiny_tokenizer(folder, renames=None, **config):
    """The tiny tokenizer, with some of its tokens spelled differently."""
    path, renames = write_checkpoint(folder, **config) / "tokenizer.json", renames or {}
    definition = json.loads(path.read_text())
    model = definition["model"]
    model["vocab"] = {renames.get(token, token): token_id for token, token_id in model["vocab"].items()}
    for added in definition["added_tokens"]:
        added["content"] = renames.get(added["content"], added["content"])
    path.write_text(json.dumps(definition))
    return load_tokenizer(folder)


@settings(derandomize=True, deadline=None)
@given(text=st.text())
def test_decoding_agrees_with_the_tokenizers_library(tokenizer, backend, text):
    ids = tokenizer.encode(text)
    assert tokenizer.decode(ids) == backend.decode(ids)


def test_special_and_padded_ids_give_no_text(tmp_path):
    assert tiny_tokenizer(tmp_path, vocab_size=72).decode(np.array([62, 7, 70, 8, -1, 63])) == "hi"


def test_a_raw_prompt_and_a_chat_each_get_one_bos(tmp_path):
    config = {"bos_token": "<s>", "chat_template": "{{ bos_token }}{{ messages[0].content }}"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    tokenizer = save_and_load(sentencepiece(), tmp_path)
    bos, blue = tokenizer.encode("blue")
    assert bos == 0
    assert tokenizer.encode_chat([{"role": "user", "content": "blue"}]) == [bos, blue]


def test_stored_truncation_and_padding_are_switched_off(tmp_path):
    backend = byte_level()
    backend.enable_truncation(4)
    backend.enable_padding(length=20)
    assert len(save_and_load(backend, tmp_path).encode("0123456789")) == 10


def test_tokens_declared_only_in_the_config_are_added(tmp_path):
    path = write_checkpoint(tmp_path) / "tokenizer_config.json"
    declared = {"65": {"content": "<think>", "special": False}, "64": {"content": "<end>", "special": True}}
    path.write_text(json.dumps({"added_tokens_decoder": declared}))
    tokenizer = load_tokenizer(tmp_path)
    assert tokenizer.encode("<think>a<end>") == [65, 0, 64]
    assert tokenizer.decode([65, 0, 64]) == "<think>a"

    path.write_text(json.dumps({"added_tokens_decoder": {"70": {"content": "<end>"}}}))
    with pytest.raises(SpecjaxError, match="cannot have id 70"):
        load_tokenizer(tmp_path)


@pytest.mark.parametrize(("prompt", "message"), [("a\ud83eb", r"lone surrogate U\+D83E"), ([1], "a string")])
def test_a_prompt_that_is_not_text_is_refused(tokenizer, prompt, message):
    with pytest.raises(SpecjaxError, match=message):
        tokenizer.encode(prompt)


def test_a_tokenizer_saved_with_a_bom_loads(tmp_path):
    (tmp_path / "tokenizer.json").write_text(byte_level().to_str(), encoding="utf-8-sig")
    assert len(load_tokenizer(tmp_path).encode(" blue")) == 1


def test_a_missing_or_broken_tokenizer_is_named(tmp_path):
    with pytest.raises(SpecjaxError, match=r"has no tokenizer\.json"):
        load_tokenizer(tmp_path)
    (tmp_path / "tokenizer.json").write_text(byte_level().to_str()[:-9], encoding="utf-8")
    with pytest.raises(SpecjaxError, match=r"tokenizer\.json is not a valid tokenizer"):
        load_tokenizer(tmp_path)


@pytest.mark.parametrize("change", [{"vocab_size": 72}, {"vocab_size": 40}, {"renames": {"</s>": "<end>"}}])
def test_extra_ids_and_renamed_special_tokens_are_compatible(tmp_path, change):
    one, other = tiny_tokenizer(tmp_path / "one"), tiny_tokenizer(tmp_path / "other", **change)
    check_same_tokens(one, other)
    check_same_tokens(other, one)


def test_swapped_tokens_are_refused(tmp_path):
    target = tiny_tokenizer(tmp_path / "target")
    draft = tiny_tokenizer(tmp_path / "draft", {"c": "x", "x": "c"})
    with pytest.raises(SpecjaxError, match=r"id 2 is 'c' in .*target but 'x' in .*draft"):
        check_same_tokens(target, draft)


@pytest.mark.real
def test_smollm2_ids_match_transformers(smollm2):
    for text, ids in SMOLLM2_TEXT["raw"].items():
        assert smollm2.encode(text) == ids
    for chat in SMOLLM2_TEXT["chats"].values():
        assert smollm2.encode_chat(chat["messages"]) == chat["ids"]


@pytest.mark.real
def test_every_smollm2_token_decodes_as_the_library_decodes_it(smollm2):
    path = find_model(smollm2.name, "tokenizer.json").folder / "tokenizer.json"
    ids = np.random.default_rng(0).permutation(49152).tolist()
    assert smollm2.decode(ids) == tokenizers.Tokenizer.from_file(str(path)).decode(ids)


def test_a_long_text_encoded_in_parts_has_the_same_ids(tokenizer, monkeypatch):
    monkeypatch.setattr(encoding, "_PART", 301)
    text = "blue  green,\n\né blue 北京 " * 100
    assert list(tokenizer.encode_lazily(text)) == tokenizer.encode(text, special_tokens=False)
