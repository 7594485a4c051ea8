"""The strict `openai` client against a real server on SmolLM2."""

import threading
from dataclasses import replace
from types import SimpleNamespace

import httpx2
import pytest

from emberline.backends.builtin import BuiltinBackend
from emberline.model.loading import load_model
from tests.support.processes import SMOL, eventually, serve_process
from tests.support.scripted import one_token
from tests.support.serving import client_for, joined, serving, settings_for, user

STORY = user("Write a long story about a lighthouse.")


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    with serve_process(tmp_path_factory.mktemp("server")) as (url, _):
        create = client_for(url).chat.completions.create
        yield lambda **fields: create(**{"model": SMOL, "messages": STORY, "max_tokens": 12} | fields)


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
