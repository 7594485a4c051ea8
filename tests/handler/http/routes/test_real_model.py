"""The strict `openai` client against a real server on SmolLM2."""

import json
import re
import threading
from dataclasses import replace
from statistics import fmean
from types import SimpleNamespace

import httpx2
import jsonschema
import pytest

from emberline.backends.builtin.backend import BuiltinBackend
from emberline.model.loading import load_model
from tests.support.processes import SMOL, eventually
from tests.support.scripted import one_token, smol_tokenizer
from tests.support.serving import client_for, joined, serving, settings_for, user

STORY = user("Write a long story about a lighthouse.")
ITEM = {"size": {"enum": ["S", "M", "L"]}, "count": {"type": "integer", "minimum": 1, "maximum": 9}}
ORDER = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 12},
        "items": {"type": "array", "items": {"$ref": "#/$defs/item"}, "minItems": 1, "maxItems": 2},
        "gift": {"type": ["boolean", "null"]},
    },
    "required": ["name", "items"],
    "additionalProperties": False,
    "$defs": {
        "item": {"type": "object", "properties": ITEM, "required": [*ITEM], "additionalProperties": False}
    },
}


@pytest.fixture
def chat(smol_url):
    create = client_for(smol_url).chat.completions.create
    return lambda **fields: create(**{"model": SMOL, "messages": STORY, "max_tokens": 12} | fields)


def texts(reply):
    return [choice.message.content for choice in reply.choices]


def test_it_answers_a_question(chat):
    [choice] = chat(messages=user("What is the capital of France?"), temperature=0, max_tokens=40).choices
    assert ("Paris" in choice.message.content, choice.finish_reason) == (True, "stop")


@pytest.mark.parametrize(
    "fields",
    [{"temperature": 0}, {"seed": 7, "n": 2, "top_p": 0.9, "presence_penalty": 1, "frequency_penalty": 0.5}],
)
def test_whole_and_streamed_replies_are_equal(chat, fields):
    whole = chat(**fields)
    chunks = list(chat(stream=True, stream_options={"include_usage": True}, **fields))
    for choice in whole.choices:
        assert joined(chunks, choice.index) == (choice.message.content, choice.finish_reason)
    assert chunks[-1].usage.total_tokens == whole.usage.total_tokens
    assert chunks[-1].usage.prompt_tokens_details.cached_tokens == 32


def test_a_stop_string_among_accepted_drafts_ends_the_reply_where_it_would(chat):
    [whole] = texts(chat(temperature=0, max_tokens=24))
    prediction, stop = {"type": "content", "content": whole}, " ".join(whole.split()[9:11])
    plain, drafted = (
        chat(temperature=0, max_tokens=24, stop=stop, **more) for more in ({}, {"prediction": prediction})
    )
    assert texts(drafted) == texts(plain) == [whole.partition(stop)[0]]
    assert drafted.usage.completion_tokens == plain.usage.completion_tokens


def test_seeds_repeat_and_choices_differ(chat):
    assert texts(chat(seed=0)) == texts(chat(seed=0))
    assert len({chat(max_tokens=4, temperature=2).choices[0].message.content for _ in range(20)}) > 15
    four = texts(chat(n=4, seed=1))
    assert (len(set(four)), texts(chat(n=4, seed=1))) == (4, four)


def test_bias_and_penalties_reach_the_sampler(chat):
    forced = {"logit_bias": {one_token(" sea"): 100}, "temperature": 0, "max_tokens": 3}
    assert texts(chat(**forced)) == [" sea sea sea"]
    eager, wary = (texts(chat(frequency_penalty=x, temperature=0, max_tokens=40))[0] for x in (-2, 2))
    assert len(set(eager.split())) < len(set(wary.split()))


@pytest.mark.parametrize(
    "fields",
    [
        {"seed": -(10**30), "top_k": 10**30, "no_repeat_ngram_size": 10**30},
        {"temperature": 1e-40, "repetition_penalty": 0.01},
        {"temperature": 1e-4, "top_p": 0, "min_p": 1, "typical_p": 1e-60, "repetition_penalty": 100},
    ],
)
def test_values_at_the_ends_of_their_ranges_are_served(chat, fields):
    assert chat(extra_body=fields, max_tokens=2).usage.completion_tokens == 2


def test_logprobs_are_finite_and_spell_the_reply_whole_and_streamed(chat):
    fields = {"logprobs": True, "top_logprobs": 3, "extra_body": {"top_k": 1}}
    [choice] = chat(**fields).choices
    entries = choice.logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in entries).decode() == choice.message.content
    for entry in entries:
        first, second, third = entry.top_logprobs
        assert (first.token, first.logprob) == (entry.token, entry.logprob)
        assert 0 > first.logprob >= second.logprob >= third.logprob > -9999
    streamed = [chunk.choices[0].logprobs for chunk in chat(stream=True, **fields)]
    assert [entry for logprobs in filter(None, streamed) for entry in logprobs.content] == entries


def test_choices_share_their_prompt_and_best_of_keeps_the_likeliest(smol_url):
    def complete(**fields):
        fields = {"prompt": ["Once upon a", "The sea"], "max_tokens": 5, "logprobs": 0, "seed": 3} | fields
        return client_for(smol_url).completions.create(model=SMOL, **fields)

    every, best = complete(n=4), complete(n=2, best_of=4)
    expected = [
        choice.text
        for rivals in (every.choices[:4], every.choices[4:])
        for choice in sorted(rivals, key=lambda choice: -fmean(choice.logprobs.token_logprobs))[:2]
    ]
    assert [(choice.index, choice.text) for choice in best.choices] == list(enumerate(expected))
    assert (best.usage.prompt_tokens, best.usage.completion_tokens) == (5, every.usage.completion_tokens)


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_an_echo_scores_exactly_the_prompt_and_the_reply(smol_url, max_tokens):
    ids = smol_tokenizer().encode("The capital of France is Paris, and the capital of Italy is Rome. " * 2)
    fields = {"model": SMOL, "prompt": [ids], "echo": True, "logprobs": 1, "max_tokens": max_tokens, "n": 2}
    reply = httpx2.post(f"{smol_url}/v1/completions", json=fields | {"temperature": 0}, timeout=120).json()
    first, second = reply["choices"]
    tokens, logprobs, top, offsets = first["logprobs"].values()
    assert first == second | {"index": 0}
    assert len(tokens) == len(logprobs) == len(top) == len(ids) + max_tokens
    assert (logprobs[0], top[0], reply["usage"]["completion_tokens"]) == (None, None, 2 * max_tokens)
    assert "".join(tokens) == first["text"]
    assert offsets == [len("".join(tokens[:at])) for at in range(len(tokens))]
    rome = tokens.index(" Rome")
    assert top[rome] == {" Rome": logprobs[rome]}


@pytest.mark.parametrize("count", [20, pytest.param(200, marks=pytest.mark.slow)])
def test_every_reply_validates_against_a_nested_schema(chat, count):
    response_format = {"type": "json_schema", "json_schema": {"name": "order", "schema": ORDER}}
    replies = [
        chat(response_format=response_format, temperature=1, n=20, seed=seed, max_tokens=400)
        for seed in range(count // 20)
    ]
    assert {choice.finish_reason for reply in replies for choice in reply.choices} == {"stop"}
    orders = [text for reply in replies for text in texts(reply)]
    assert len(set(orders)) > count / 2
    for order in orders:
        jsonschema.validate(json.loads(order), ORDER)


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"structured_outputs": {"choice": ["yes", 'a "b" \\ é']}}, r'yes|a "b" \\ é'),
        ({"guided_choice": ["only"]}, "only"),
        ({"guided_choice": ["a\x7f\u2028\n😀", "<|im_end|>"]}, r"a\x7f\u2028\n😀|<\|im_end\|>"),
        ({"guided_regex": "^(a|b) c$"}, "[ab] c"),
        ({"guided_regex": "a{9}", "no_repeat_ngram_size": 1, "typical_p": 0.5}, "a{9}"),
        ({"guided_regex": r"\d{2}/[a-c]{3}"}, r"\d{2}/[a-c]{3}"),
    ],
)
def test_a_reply_keeps_to_its_choices_or_its_regex(chat, fields, pattern):
    for text in texts(chat(extra_body=fields, n=4, seed=0, max_tokens=30)):
        assert re.fullmatch(pattern, text)


def test_a_json_object_is_one_though_the_prompt_asks_for_prose(chat):
    hurry = {one_token(closing): 100 for closing in ('"}', "}", "]")}  # the model would go on and on
    [text] = texts(
        chat(response_format={"type": "json_object"}, logit_bias=hurry, temperature=0, max_tokens=99)
    )
    assert isinstance(json.loads(text), dict)


@pytest.mark.parametrize("tool_choice", ["required", {"type": "function", "function": {"name": "order"}}])
def test_a_call_can_be_forced_on_a_model_that_knows_no_tools(chat, tool_choice):
    tools = [
        {"type": "function", "function": each}
        for each in [{"name": "order", "parameters": ORDER}, {"name": "wait"}]
    ]
    reply = chat(tools=tools, tool_choice=tool_choice, parallel_tool_calls=False, n=3, seed=0, max_tokens=400)
    for choice in reply.choices:
        [call] = choice.message.tool_calls
        assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
        assert call.function.name == "order" or tool_choice == "required"
        jsonschema.validate(
            json.loads(call.function.arguments), ORDER if call.function.name == "order" else {"const": {}}
        )


def test_the_port_opens_before_the_model_and_the_first_chunk_comes_before_the_last_token(tmp_path):
    may_load, has_first_chunk, waits = threading.Event(), threading.Event(), []

    def load(settings):
        may_load.wait(60)
        model = load_model(settings)

        def run(chunks):
            if chunks[0].sequence.output_length == 7:
                waits.append(has_first_chunk.wait(60))
            return model.runner.run(chunks)

        return replace(
            model, runner=SimpleNamespace(run=run, forget=model.runner.forget, shares_prefixes=True)
        )

    settings = settings_for(store=str(tmp_path))
    with serving(settings, BuiltinBackend(settings, load)) as url:
        assert httpx2.get(f"{url}/health").json() == {"status": "ok"}
        assert httpx2.get(f"{url}/ready").status_code == 503
        may_load.set()
        stream = client_for(url).chat.completions.create(
            model=SMOL, messages=STORY, max_tokens=8, temperature=0, stream=True
        )
        for chunk in stream:
            if chunk.choices[0].delta.content:
                has_first_chunk.set()
        assert waits == [True]
        assert eventually(lambda: httpx2.get(f"{url}/ready").is_success)
