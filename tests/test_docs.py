import dataclasses
import re
from pathlib import Path

import numpy as np
import pytest
import scipy.special

import specjax
from specjax.cli.evaluate import Experiment
from specjax.cli.options import KEYS
from specjax.serving.endpoint import Endpoint
from specjax.utils.fields import scalar_types
from specjax_train.recipes import RECIPES
from tests.helpers import MEDIUM, REPETITIVE, SMALL, all_logits, outputs, pad, run

DOCS = Path(__file__).parents[1] / "docs"
LONG = {"max_position_embeddings": 512}


def run_page(page, folder):
    """Runs the page's examples as one program, with a tiny model in SmolLM2's place."""
    blocks = re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)
    names = {"__name__": __name__}
    exec("\n".join(blocks).replace(MEDIUM, str(folder)).replace(SMALL, str(folder)), names)
    return names


def test_the_python_examples_run(tiny_folder):
    names = run_page("python.md", tiny_folder(**LONG))
    answer = names["result"].tokens[0].tolist()
    assert names["result"].accepted[0] > 0
    assert names["sparse"].tokens[0].tolist() == answer
    assert names["state"].tokens[0].tolist() == names["prompts"][0].tolist() + answer


@pytest.mark.thorough
def test_the_rl_examples_run(tiny_folder, monkeypatch):
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda folder, name: f"{folder}/{name}")
    names = run_page("rl.md", folder := tiny_folder(**LONG))
    assert [len(each) for each in names["sampled"]] == [len(each.token_ids) for each in names["group"]]
    assert names["rollout"]._cache_size() == 1

    result, prompts = names["result"], np.asarray(names["prompts"])
    model = specjax.load_model(folder, weights=names["weights"])
    for row, logprobs in zip(outputs(result), np.asarray(result.logprobs), strict=True):
        assert names["full_stop"] not in row[:-1]
        logits = all_logits(model, pad([[*prompts[0], *row]], 64)[0])[0, prompts.shape[1] - 1 :]
        expected = scipy.special.log_softmax(np.asarray(logits), axis=-1)[np.arange(len(row)), row]
        np.testing.assert_allclose(logprobs[: len(row)], expected, atol=1e-4)


@pytest.mark.thorough
def test_the_manuals_own_parts_work(tiny, tiny_folder):
    names, params = run_page("extending.md", tiny_folder(**LONG)), specjax.Params(tiny(**LONG))
    plain = specjax.Engine(tiny_folder(**LONG), method="plain").generate(
        "Say 'one, two, three' five times.", max_tokens=48
    )
    assert names["copying"].token_ids == plain.token_ids
    assert 0 < names["copying"].stats.accepted < names["copying"].stats.drafted

    prompts, repeating = [REPETITIVE, [9, 3]], run_page("start.md", None)["decoder"]
    expected, growing = outputs(run("plain", params, prompts, 100)), run(names["growing"], params, prompts, 100)
    assert outputs(growing) == outputs(run(repeating, params, prompts, 100)) == expected
    assert growing.accepted.any()

    # The default window holds the whole context, and repeats the sinks.
    narrow = dataclasses.replace(names["windowed"], verifier=names["SinksAndWindow"](4))
    assert outputs(run(names["windowed"], params, prompts, 100)) == expected
    assert outputs(run(narrow, params, prompts, 100)) != expected
    assert not narrow.lossless


@pytest.mark.parametrize(
    ("page", "names"),
    [
        ("python.md", specjax.__all__),
        ("cli.md", list(KEYS)),
        ("serving.md", list(scalar_types(Endpoint))),
        ("evaluation.md", list(scalar_types(Experiment))),
        *(("training.md", list(scalar_types(each))) for each in RECIPES.values()),
    ],
)
def test_every_public_name_is_documented(page, names):
    text = (DOCS / page).read_text()
    assert [name for name in names if not re.search(rf"`{name}\b", text)] == []
