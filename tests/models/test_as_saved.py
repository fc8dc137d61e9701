"""A model answers as it was trained to, however its checkpoint was saved."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import specjax
from specjax.engine import sizing
from specjax.models.checkpoint import open_checkpoint
from specjax.networks.folder import open_drafter
from specjax.utils import free_memory
from tests.helpers import TRAINED, outputs, run
from tests.models.test_checkpoint import EMBEDDING, HEAD, NORM, change_tensors, stored
from tests.text.pieces import train
from tests.tiny import write_checkpoint

END = 63  # </s>


def with_logits(folder, logits, **options):
    """A checkpoint that gives these logits, by token id, after any token. The others are about 0."""
    tensors = stored(write_checkpoint(folder, num_hidden_layers=1, **options))
    tensors = {name: np.zeros_like(tensor) for name, tensor in tensors.items()}
    tensors[EMBEDDING][:, 1:] = 1
    tensors[EMBEDDING][:, 0] = tensors[NORM][0] = 1
    tensors[HEAD] = np.zeros_like(tensors[EMBEDDING])
    tensors[HEAD][list(logits), 0] = list(logits.values())
    change_tensors(folder, tensors)
    return folder


def answer(folder, **options):
    return outputs(run("plain", specjax.Params(specjax.load_model(folder, **options)), [[1, 2]], 3))[0]


@pytest.mark.parametrize(("dtype", "best"), [("float16", 1.002), ("float32", 1.0001)])
def test_the_default_dtype_loses_none_of_the_checkpoints_bits(tmp_path, dtype, best):
    assert answer(with_logits(tmp_path, {4: 1.0, 5: best}, dtype=dtype)) == [5, 5, 5]


def test_the_matrices_decide_the_dtype_and_not_the_config_or_the_norms(tmp_path):
    tensors = stored(write_checkpoint(tmp_path, dtype="bfloat16", torch_dtype="float32"))
    change_tensors(tmp_path, {NORM: tensors[NORM].astype(np.float32)})
    assert specjax.load_model(tmp_path).dtype.name == "bfloat16"
    change_tensors(tmp_path, {HEAD: tensors[HEAD].astype(np.float16)})
    assert specjax.load_model(tmp_path).dtype.name == "float32"


def test_a_model_that_fits_only_if_rounded_names_the_flag(tiny_folder, monkeypatch):
    size = (tiny_folder() / "model.safetensors").stat().st_size
    monkeypatch.setattr(free_memory, "free_bytes", lambda devices: 3 * size // 4)
    with pytest.raises(specjax.SpecjaxError, match="--dtype bfloat16"):
        specjax.load_model(tiny_folder())
    assert specjax.load_model(tiny_folder(), dtype="bfloat16").dtype.name == "bfloat16"


@pytest.mark.thorough
@pytest.mark.parametrize("method", ["draft", "dflash", "hspec"])
def test_a_drafter_may_have_another_dtype_than_its_target(tiny, tiny_folder, tiny_drafter, method):
    if method == "draft":
        decoder, drafter = method, specjax.load_model(tiny_folder(dtype="bfloat16", num_hidden_layers=1))
        target = tiny()
    else:
        decoder = specjax.Decoder(TRAINED[method], specjax.FixedLength(2))
        drafter = specjax.load_drafter(tiny_drafter(method), tiny_folder())
        target = specjax.load_model(tiny_folder(), dtype="bfloat16")
    expected = outputs(run("plain", specjax.Params(target), [[1, 2]], 3))
    assert outputs(run(decoder, specjax.Params(target, drafter), [[1, 2]], 3)) == expected


def test_a_trained_head_is_used_though_the_config_ties_it(tmp_path):
    with_logits(tmp_path, {}, vocab_size=72, tie_word_embeddings=True)
    head = stored(tmp_path)[EMBEDDING]
    head[-1, 0] = 2
    change_tensors(tmp_path, {HEAD: head})
    assert answer(tmp_path, dtype="float32") == [71, 71, 71]


def test_the_memory_plan_counts_that_head(tmp_path, monkeypatch):
    needed = []
    monkeypatch.setattr(sizing, "require_memory", lambda size, *_: needed.append(size))
    embedding = stored(write_checkpoint(tmp_path, tie_word_embeddings=True))[EMBEDDING]
    sizes = []
    for head in (embedding, 2 * embedding):
        change_tensors(tmp_path, {HEAD: head})
        specjax.Engine(tmp_path, method="plain", dtype="float32").tokenize("hi")
        sizes.append(needed[-1])
    assert sizes[1] - sizes[0] == embedding.nbytes


def test_an_answer_ends_at_the_token_that_only_the_tokenizer_names(cli, tmp_path):
    with_logits(tmp_path, {END: 1.0}, eos_token_id=0)
    (tmp_path / "tokenizer_config.json").write_text('{"eos_token": "</s>"}')
    flags = "--raw", "--method", "plain", "--dtype", "float32", "--json"
    (row,) = cli("generate", "hi", "--model", tmp_path, *flags).rows
    assert (row["token_ids"], row["finish_reason"]) == ([END], "stop")


@pytest.mark.parametrize(
    ("file", "content", "expected"),
    [
        ("tokenizer_config.json", {"eos_token": {"content": "</s>"}}, (0, END)),
        ("tokenizer_config.json", {"eos_token": "c"}, (0, 2)),
        ("tokenizer_config.json", {"eos_token": "<unknown>"}, (0,)),
        ("tokenizer_config.json", {"eos_token": None}, (0,)),
        ("special_tokens_map.json", {"eos_token": "</s>"}, (0, END)),
    ],
)
def test_the_tokenizers_end_is_read_in_each_of_its_spellings(tmp_path, file, content, expected):
    (write_checkpoint(tmp_path, eos_token_id=0) / file).write_text(json.dumps(content))
    assert specjax.load_model(tmp_path).config.eos_ids == expected


def test_the_end_of_a_sentencepiece_model_is_read_too(tmp_path):
    pieces = train()
    (write_checkpoint(tmp_path) / "tokenizer.json").unlink()
    (tmp_path / "tokenizer.model").write_bytes(pieces.SerializeToString())
    (tmp_path / "tokenizer_config.json").write_text('{"eos_token": "</s>"}')
    (end,) = specjax.load_model(tmp_path).config.eos_ids
    assert pieces.pieces[end].piece == "</s>"


@pytest.mark.parametrize(
    "rename",
    [
        lambda name: f"_orig_mod.{name}",
        lambda name: f"module._orig_mod.{name}",
        lambda name: name.replace(".mlp.", "._checkpoint_wrapped_module.mlp."),
    ],
)
def test_the_names_that_pytorchs_wrappers_add_are_dropped(tmp_path, rename):
    tensors = stored(with_logits(tmp_path, {5: 1.0}))
    save_file({rename(name): tensor for name, tensor in tensors.items()}, tmp_path / "model.safetensors")
    assert answer(tmp_path, dtype="float32") == [5, 5, 5]


def test_another_prefix_is_named_as_the_cause(tmp_path):
    tensors = stored(write_checkpoint(tmp_path))
    save_file({f"policy.{name}": tensor for name, tensor in tensors.items()}, tmp_path / "model.safetensors")
    with pytest.raises(specjax.SpecjaxError, match=r"hold policy\.lm_head\.weight, so save them without that"):
        specjax.load_model(tmp_path)


def test_a_digest_follows_every_value_and_not_the_name_or_the_shards(tiny_folder, tiny_drafter, tmp_path):
    assert open_checkpoint(tiny_folder(shards=3)).digest() == open_checkpoint(tiny_folder()).digest()
    model = shutil.copytree(tiny_folder(), tmp_path / "model")
    for folder, open_folder in ((model, open_checkpoint), (tiny_drafter("dflash"), open_drafter)):
        seen, tensors = {open_folder(folder).digest()}, load_file(folder / "model.safetensors")
        for tensor in tensors.values():
            tensor.view(np.uint8).flat[tensor.nbytes // 2] ^= 1
            save_file(tensors, folder / "model.safetensors")
            seen.add(open_folder(folder).digest())
        assert len(seen) == len(tensors) + 1
