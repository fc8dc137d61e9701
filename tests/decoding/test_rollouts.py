"""Log-probabilities and stop token ids, as an RL loop uses them."""

import json
from pathlib import Path

import jax
import numpy as np
import pytest
import scipy.special
from safetensors.numpy import load_file

import specjax
from specjax import Decoder, FixedLength, Params, Sampling, SpecjaxError
from tests.expected import SMOLLM2, TINY
from tests.helpers import DECODERS, SMALL, TRAINED, all_logits, outputs, pad, run, sparse_decoders

RECORDED = json.loads((Path(__file__).parents[1] / "expected" / "logprobs.json").read_text())["cases"]
NAME = "llama-repetition-penalty"
LOSSLESS = {
    **DECODERS,
    **sparse_decoders(16),
    **{name: Decoder(drafter, FixedLength(3)) for name, drafter in TRAINED.items()},
    "suffix": Decoder(specjax.SuffixDrafter(), specjax.LookupLength(7)),
    "self": Decoder(specjax.QuantizedDrafter(None)),
    "specstream": Decoder(specjax.RunAhead(3), FixedLength(3), specjax.StreamedKV(chunk=8, tail=4)),
    "auto": Decoder(specjax.OneOf((specjax.ModelDrafter(lazy=True),)), specjax.AutoLength(3)),
}


def rescored(model, prompts, answers):
    """Returns each answer's log-probabilities from one dense pass, which test_transformer.py pins."""
    texts = pad([prompt + answer for prompt, answer in zip(prompts, answers, strict=True)], 64)[0]
    everything = scipy.special.log_softmax(np.asarray(all_logits(model, texts)), axis=-1)
    return [
        row[np.arange(len(answer)) + len(prompt) - 1, answer]
        for row, prompt, answer in zip(everything, prompts, answers, strict=True)
    ]


@pytest.mark.parametrize(
    "method", [name if name == "draft" else pytest.param(name, marks=pytest.mark.thorough) for name in LOSSLESS]
)
def test_logprobs_equal_transformers_and_new_weights_compile_nothing(
    tiny, tiny_folder, tiny_drafter, compilations, method
):
    case, folder, decoder = TINY[NAME], tiny_folder(), LOSSLESS[method]
    prompts = [case.prompt_ids, [9, 3, 9, 3, 9], list(range(58))]  # The context cuts the last one short.
    drafter = tiny(num_hidden_layers=1)
    if method in TRAINED:
        drafter = specjax.load_drafter(tiny_drafter(method), folder)
    sampling = {
        "temperature": np.array([0, 0.7, 1.5]),
        "top_k": 9,
        "repetition_penalty": case.repetition_penalty,
    }

    def rollout(seed):
        model = specjax.load_model(folder, weights=load_file(tiny_folder(seed=seed) / "model.safetensors"))
        model = specjax.with_draft_weights(model) if method == "self" else model
        result = run(decoder, Params(model, drafter), prompts, 20, logprobs=True, **sampling)
        for row, expected in zip(
            np.asarray(result.logprobs), rescored(tiny(seed=seed), prompts, outputs(result)), strict=True
        ):
            np.testing.assert_allclose(row, np.pad(expected, (0, 20 - len(expected))), atol=1e-4)
        return jax.device_get(result)

    first = rollout(0)
    assert (outputs(first)[0], first.lengths.tolist()) == (case.greedy_ids, [20, 20, 6])
    assert method == "plain" or first.drafted.any()
    np.testing.assert_allclose(first.logprobs[0], RECORDED[NAME], atol=1e-4)
    compilations.clear()
    assert outputs(rollout(1)) != outputs(first)
    assert not compilations


@pytest.mark.real
@pytest.mark.thorough
def test_smollm2s_logprobs_equal_transformers():
    chats, model = SMOLLM2[SMALL].chats, specjax.load_model(SMALL, dtype="float32")
    result = run("ngram", Params(model), [each.prompt_ids for each in chats.values()], 32, logprobs=True)
    assert outputs(result) == [each.greedy_ids for each in chats.values()]
    for row, name in zip(np.asarray(result.logprobs), chats, strict=True):
        np.testing.assert_allclose(row[: len(RECORDED[SMALL][name])], RECORDED[SMALL][name], atol=1e-3)


@pytest.mark.parametrize(("logprobs", "is_asked"), [(None, False), (False, False), (True, True), (0, True)])
def test_only_a_batch_that_asks_has_logprobs(tiny, logprobs, is_asked):
    def generate(params, sampling):
        return specjax.generate(Decoder(), params, [[1]], sampling=sampling, max_tokens=2)

    assert (
        jax.eval_shape(generate, Params(tiny()), Sampling(logprobs=logprobs)).logprobs is not None
    ) == is_asked


def test_each_row_ends_at_its_own_stop_ids_even_inside_a_round(tiny):
    twins, prompts = Params(tiny(), tiny()), [[first, 3] for first in range(16)]
    references = outputs(run("draft", twins, prompts, 20, stop_token_ids=np.full((16, 2), -1)))
    stops = np.array([[row[at], -1] for at, row in enumerate(references)])
    stopped = outputs(run("draft", twins, prompts, 20, stop_token_ids=stops, ignore_eos=True))
    assert stopped == [row[: row.index(stop) + 1] for row, (stop, _) in zip(references, stops, strict=True)]
    assert {len(row) for row in references} == {20}
    assert {len(row) for row in stopped} >= {1, 2, 3, 4}


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("stop_token_ids", each) for each in ([64], [-2], [1.5], "a", [[1], [2, 3]], [[1]] * 3, [1] * 33)),
        *(("logprobs", each) for each in (5, "yes", [True, False])),
    ],
)
def test_a_bad_setting_is_named(tiny, name, value):
    with pytest.raises(SpecjaxError, match=name):
        specjax.generate(
            Decoder(), Params(tiny()), [[1], [2]], sampling=Sampling(**{name: value}), max_tokens=2
        )
