"""What `Engine` takes as models and prompts, and how it refuses the rest."""

import numpy as np
import pytest

from specjax import Engine, Request, SpecjaxError
from tests.helpers import SMALL_PAGES, ids, tokens

HI = {"role": "user", "content": "hi"}
CHAT = [HI, {"role": "assistant", "content": "yes"}, {"role": "user", "content": "no"}]


class Table:
    """Like a data frame, it iterates over its columns' names."""

    columns = ("prompt", "answer")

    def __iter__(self):
        return iter(self.columns)


@pytest.fixture(scope="module")
def plain(tiny_folder):
    return Engine(tiny_folder(), method="plain", **SMALL_PAGES)


def test_a_message_or_a_list_of_them_is_one_chat(plain):
    short, long = plain.generate([Request(messages=[HI]), Request(messages=CHAT)], max_tokens=6)
    assert short.token_ids != long.token_ids
    assert plain.generate(HI, max_tokens=6).token_ids == short.token_ids
    assert plain.generate(CHAT, max_tokens=6).token_ids == long.token_ids
    assert tokens(plain.generate([CHAT, "hi", [HI]], max_tokens=6)) == tokens([long, short, short])
    assert plain.tokenize(CHAT) == plain.tokenize(Request(messages=CHAT))


@pytest.mark.parametrize(
    ("prompts", "cause"),
    [
        ({"first": "hi", "second": "ho"}, "not a dict"),
        (Table(), "not a Table"),
        (b"hi", "not a bytes"),
        (None, "not a NoneType"),
        (["hi", HI], "a list of its own"),
        (np.array([1, 2]), r"prompts\[0\]: a prompt is text"),
    ],
)
def test_what_merely_iterates_is_no_list_of_prompts(plain, prompts, cause):
    with pytest.raises(SpecjaxError, match=cause):
        plain.generate(prompts)


@pytest.mark.parametrize(("bad", "cause"), [("x" * 100, "context holds 64"), (" ", "empty"), (ids([64]), "63")])
def test_an_error_says_which_of_several_prompts_is_at_fault(plain, bad, cause):
    with pytest.raises(SpecjaxError, match=rf"^prompts\[2\]: .*{cause}"):
        plain.generate(["a", "b", bad, "c"])


@pytest.mark.parametrize("argument", ["model", "draft_model", "drafter"])
def test_an_object_in_place_of_a_name_is_refused(tiny, tiny_folder, argument):
    with pytest.raises(SpecjaxError, match=f"{argument} must be a folder or a hub id, not a Model"):
        Engine(**{"model": tiny_folder(), argument: tiny()})
