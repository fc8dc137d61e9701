import re
from pathlib import Path

import pytest

import specjax
from specjax.cli.evaluate import Experiment
from specjax.cli.options import KEYS
from specjax.serving.endpoint import Endpoint
from specjax.utils.fields import scalar_types
from specjax_train.recipes import RECIPES
from tests.helpers import MEDIUM, SMALL

DOCS = Path(__file__).parents[1] / "docs"


def test_the_python_examples_run(tiny_folder):
    """On a tiny model in SmolLM2's place."""
    folder = str(tiny_folder(max_position_embeddings=512))
    blocks = re.findall(r"```python\n(.*?)```", (DOCS / "python.md").read_text(), re.DOTALL)
    names = {}
    exec("\n".join(blocks).replace(MEDIUM, folder).replace(SMALL, folder), names)
    assert names["result"].accepted[0] > 0
    assert (
        names["repeated"].tokens.tolist() == names["sparse"].tokens.tolist() == names["result"].tokens.tolist()
    )
    state, answer = names["state"], names["result"].tokens[0].tolist()
    text = names["prompts"][0].tolist() + answer
    assert state.tokens[0].tolist() == text
    assert state.drafter[0].tolist() == [text[:-1].count(token) for token in range(64)]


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
