"""Structured output is valid, and is the target's own under its grammar, whatever is drafted."""

import collections
import itertools
import json
import re
from dataclasses import replace

import jsonschema
import numpy as np
import pytest
import scipy.special
from scipy import stats

from specjax import Engine, Request, SpecjaxError
from specjax.engine.presets import PRESETS
from specjax.text.matcher import Matcher, Walk
from tests.helpers import SMALL, SMALL_PAGES, all_free, all_logits, pad, sparse_settings, tokens
from tests.tiny_chat import CONFIG, END

ONE_LAYER = CONFIG | {"num_hidden_layers": 1}
SHORT = {"type": "string", "maxLength": 6}


def record(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": [*properties],
        "additionalProperties": False,
    }


SCHEMAS = [
    record(name=SHORT, is_alive={"type": "boolean"}),
    record(size={"enum": ["small", "large", 3, None]}, count={"type": "integer", "minimum": -5, "maximum": 90}),
    {"type": "array", "items": record(id={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"}), "maxItems": 3},
    record(at={"type": "string", "format": "date"}, note={"anyOf": [SHORT, {"type": "null"}]}),
    record(left={"$ref": "#/$defs/side"}, right={"$ref": "#/$defs/side"})
    | {"$defs": {"side": record(x=SHORT)}},
    record(
        naïve={"const": 'a "quoted"\nline ✓'},
        pair={"prefixItems": [SHORT, SHORT], "items": False, "type": "array"},
    ),
    record(first=SHORT, second=SHORT) | {"required": ["second"]},
    record(even={"type": "integer", "multipleOf": 2, "minimum": 0, "maximum": 999}),
]
FORMS = [
    *({"json": each, "whitespace_pattern": " ?"} for each in SCHEMAS[:3]),
    {"json": SCHEMAS[4], "disable_any_whitespace": True},
    {"regex": "([a-f]{3} then ){4}done"},
    None,
]
REQUESTS = [
    Request("ab then " * 9 * (1 + at % 2), structured_outputs=each, max_tokens=70)
    for at, each in enumerate(FORMS)
]


@pytest.fixture(scope="module")
def pair(chat_folder):
    settings = {"method": "draft", "draft_length": 3, "batch_size": 16, "max_context": 512}
    return Engine(chat_folder(), draft_model=chat_folder(num_hidden_layers=1), **settings, **SMALL_PAGES)


@pytest.fixture(scope="module")
def expected(chat_folder):
    return tokens(Engine(chat_folder(), method="plain", **SMALL_PAGES).generate(REQUESTS))


def test_plains_tokens_are_the_likeliest_that_the_grammar_allows(pair, tiny, expected):
    for request, output in zip(REQUESTS[:-1], expected, strict=False):
        prompt, matcher = pair.tokenize(request), pair.setup.matchers.new(request.grammar)
        logits = np.asarray(all_logits(tiny(**CONFIG), pad([prompt + output], 256)[0]))[0, len(prompt) - 1 :]
        for place, token in enumerate(output):
            matcher.follow(output[:place])
            allowed = np.unpackbits(matcher.bitmask(), bitorder="little") > 0
            assert token == np.where(allowed, logits[place], -np.inf).argmax()


def test_rows_with_and_without_grammars_share_a_batch(pair, expected):
    done = pair.generate(REQUESTS)
    assert tokens(done) == expected
    assert re.fullmatch(FORMS[4]["regex"], done[4].text)
    assert (done[4].finish_reason, done[4].token_ids[-1], all_free(pair)) == ("stop", END, True)


@pytest.mark.thorough
@pytest.mark.parametrize("method", sorted(PRESETS.keys() - {"plain", "draft", "dustin"}))
def test_every_lossless_method_gives_plains_tokens(chat_folder, tiny_drafter, tmp_path, expected, method):
    needs, settings = PRESETS[method].needs, sparse_settings(tmp_path) | SMALL_PAGES | {"max_context": 256}
    drafter = needs.trained and tiny_drafter(method, ONE_LAYER if needs.draft_model else CONFIG)
    if method in ("auto", "aspire"):
        del settings["draft_length"]
    if method == "specstream":
        settings |= {"offload": "always", "offload_chunk": 8, "offload_tail": 4, "overlap": "always"}
    small = chat_folder(num_hidden_layers=1)
    done = Engine(chat_folder(), draft_model=small, drafter=drafter, method=method, **settings).generate(
        REQUESTS
    )
    assert tokens(done) == expected
    assert sum(each.stats.accepted for each in done[:-1]) > 0


def test_forced_tokens_are_free_drafts(pair):
    request = Request("hi", structured_outputs={"choice": ["the one and only answer"]})
    with_drafts, without = pair.generate(request), pair.generate(request, speculation=False)
    assert with_drafts.text == without.text == "the one and only answer"
    assert with_drafts.stats.rounds == -(-without.stats.rounds // 4)
    assert without.stats.drafted == 0


def test_a_preempted_request_keeps_its_place_in_the_grammar(pair, expected):
    *_, last = (pair.core.sleep() or update.completion for update in pair.stream(REQUESTS[4]))
    assert last.token_ids == expected[4]
    assert last.stats.preemptions > 3


def validate_samples(engine, **options):
    schemas = SCHEMAS * 25
    forms = ({"json": each} for each in schemas)
    done = engine.generate(
        [
            Request("Answer in JSON.", structured_outputs=each, seed=at, **options)
            for at, each in enumerate(forms)
        ]
    )
    for schema, each in zip(schemas, done, strict=True):
        jsonschema.validate(json.loads(each.text), schema, format_checker=jsonschema.FormatChecker())
    assert len({each.text for each in done}) > 100


def test_200_sampled_answers_to_varied_schemas_are_valid(pair):
    validate_samples(pair, temperature=1.0, max_tokens=480)


@pytest.mark.real
@pytest.mark.slow
def test_200_of_smollm2s_are_valid_too():
    validate_samples(Engine(SMALL, batch_size=16), temperature=1.0, max_tokens=1000)


def goodness_of_fit(engine, model):
    """A chi-square p-value, and the share of drafts accepted. The `x` is forced, and a draft may be illegal."""
    places, samples, temperature = ["ab", "abc", "x", "abc", "ab"], 2000, 1.5
    id_of = {char: engine.setup.tokenizer.encode(char)[0] for char in "abcx"}
    options = {"logit_bias": dict.fromkeys(id_of.values(), 30), "temperature": temperature, "max_tokens": 6}
    request = Request("hi", structured_outputs={"regex": "".join(f"[{each}]" for each in places)}, **options)
    done = engine.generate([replace(request, seed=at) for at in range(samples)])
    prompt, texts = engine.tokenize(request), list(map("".join, itertools.product(*places)))
    logits = np.asarray(
        all_logits(model, np.array([prompt + [id_of[each] for each in text] for text in texts]))
    )

    def chance(text, logits):
        steps = (
            scipy.special.softmax(row[[id_of[each] for each in legal]].astype(float) / temperature)
            for row, legal in zip(logits, places, strict=False)
        )
        return np.prod([p[legal.index(char)] for p, legal, char in zip(steps, places, text, strict=True)])

    counts = collections.Counter(each.text for each in done)
    expected = samples * np.array(list(map(chance, texts, logits[:, len(prompt) - 1 :])))
    cells = np.where(expected >= 10, np.arange(len(texts)), expected.argmax())  # Pools the rare outputs.
    observed, expected = (
        np.bincount(cells, each)[np.unique(cells)] for each in ([counts[text] for text in texts], expected)
    )
    rate = sum(each.stats.accepted for each in done) / sum(each.stats.drafted for each in done)
    return stats.chisquare(observed, expected).pvalue, rate


@pytest.mark.thorough
def test_sampling_follows_the_masked_target(pair, tiny, monkeypatch):
    fit, accepted = goodness_of_fit(pair, tiny(**CONFIG))
    assert fit > 0.001
    assert 0.2 < accepted < 0.9
    walk = Matcher.walk

    def dropping_illegal_drafts(*arguments):
        drafts, forced, bitmasks = walk(*arguments)
        return Walk(drafts[: len(bitmasks) - 1], forced[: len(bitmasks) - 1], bitmasks)

    monkeypatch.setattr(Matcher, "walk", dropping_illegal_drafts)
    assert goodness_of_fit(pair, tiny(**CONFIG))[0] < 1e-6


@pytest.mark.parametrize(
    ("form", "pattern"),
    [
        ({"choice": ['a "b"', "naïve\n"]}, 'a "b"|naïve\n'),
        ({"regex": r"\d{2}/\d{2}"}, "[0-9]{2}/[0-9]{2}"),
        ({"grammar": 'root ::= "(" digit ")"\ndigit ::= [0-9]'}, r"\([0-9]\)"),
        ({"grammar": 'start: "[" WORD "]"\nWORD: /[a-z]{2}/'}, r"\[[a-z]{2}\]"),
        ({"json": '{"enum": [12, 34]}', "regex": None, "disable_any_whitespace": False}, "12|34"),
        ({"json_object": True}, r"(?s)\{.*"),
    ],
)
def test_each_form_holds(pair, form, pattern):
    assert re.fullmatch(pattern, pair.generate("hi", structured_outputs=form, max_tokens=20).text)


@pytest.mark.parametrize(
    ("form", "cause"),
    [
        ("json", "must be an object"),
        ({}, "exactly one"),
        ({"json": {}, "regex": "a"}, "exactly one"),
        ({"jsn": {}}, "did you mean 'json'"),
        ({"json": "{"}, "must be a JSON object"),
        ({"json": {"type": "text"}}, "Invalid type: text"),
        ({"json": {"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}}, "uniqueItems"),
        ({"json": {"enum": ["a" * 2**20]}}, "over 1,048,576 characters"),
        ({"regex": "(a"}, "cannot be used: .* unclosed group"),
        ({"choice": []}, "list of texts"),
        ({"grammar": "root ::= ("}, "bad grammar"),
        ({"grammar": "start: missing"}, "missing"),
    ],
)
def test_a_bad_form_is_refused_before_any_weights_load(chat_folder, form, cause):
    engine = Engine(chat_folder())
    with pytest.raises(SpecjaxError, match=cause):
        engine.generate("hi", structured_outputs=form)
    assert engine._frontend is None


def test_a_grammar_that_fails_midway_fails_only_its_request(pair, expected, monkeypatch):
    follow = Matcher.follow
    monkeypatch.setattr(
        Matcher, "follow", lambda own, output: follow(own, [*output[:5], *[0] * len(output[5:])])
    )
    done = []
    with pytest.raises(SpecjaxError, match=r"prompts\[0\]: the grammar failed"):
        done.extend(each.completion for each in pair.stream(REQUESTS[4:]) if each.completion)
    assert (tokens(done), all_free(pair)) == (expected[5:], True)


def test_the_command_line_takes_a_schema_from_a_file(cli, chat_folder, tmp_path):
    (tmp_path / "schema.json").write_text(json.dumps({"enum": ["yes", "no"]}), encoding="utf-8-sig")
    flags = ["--model", chat_folder(), "--method", "plain", "--json-schema", tmp_path / "schema.json"]
    assert json.loads(cli("generate", "hi", *flags).out) in ("yes", "no")
