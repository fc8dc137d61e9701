"""Small tokenizers of the two kinds in use, each able to spell any text byte by byte."""

import pytest
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from specjax.text.tokenizer import load_tokenizer


def byte_level():
    """As in SmolLM2, Llama 3 and Qwen."""
    merges = [("Ġ", "b"), ("l", "u"), ("Ġb", "lu"), ("Ġblu", "e"), ("e", "e"), ("ee", "n"), ("Ġ", "ð")]
    backend = _bpe(sorted(pre_tokenizers.ByteLevel.alphabet()), merges)
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return backend


def sentencepiece():
    """As in Llama 2: it adds BOS and a leading space."""
    alphabet = [*(f"<0x{byte:02X}>" for byte in range(256)), *"▁bluen"]
    backend = _bpe(alphabet, [("▁", "b"), ("l", "u"), ("▁b", "lu"), ("▁blu", "e")], byte_fallback=True)
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    )
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return backend


def _bpe(alphabet, merges, **options):
    tokens = ["<s>", *alphabet, *("".join(pair) for pair in merges)]
    backend = tokenizers.Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, merges, **options))
    backend.add_special_tokens(["<s>"])
    return backend


def save_and_load(backend, folder):
    backend.save(str(folder / "tokenizer.json"))
    return load_tokenizer(folder)


@pytest.fixture(scope="session", params=[byte_level, sentencepiece])
def backend(request):
    return request.param()


@pytest.fixture(scope="session")
def tokenizer(backend, tmp_path_factory):
    return save_and_load(backend, tmp_path_factory.mktemp("tokenizer"))


@pytest.fixture(scope="session")
def smollm2():
    return load_tokenizer("HuggingFaceTB/SmolLM2-135M-Instruct")
