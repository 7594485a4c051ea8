"""/v1/responses, with a scripted runner."""

import httpx2
import openai
import pytest

from emberline.protocol.responses import ResponsesRequest
from tests.handler.http.routes.test_tools import WEATHER, call_for
from tests.support.processes import SMOL
from tests.support.scripted import emoji_bytes, smol_tokenizer
from tests.support.serving import error_of

FLAT_TOOLS = [{"type": "function", **WEATHER}]


def test_a_response_and_its_events(client, runner):
    runner.write(f"Let me see.{call_for('Oslo')}")
    request = {"model": SMOL, "input": "Hi", "instructions": "Be brief.", "tools": FLAT_TOOLS}
    whole, events = client.responses.create(**request), list(client.responses.create(**request, stream=True))
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert list(dict.fromkeys(event.type.removeprefix("response.") for event in events)) == [
        *("created", "in_progress", "output_item.added", "content_part.added", "output_text.delta"),
        *("output_text.done", "content_part.done", "output_item.done"),
        *("function_call_arguments.delta", "function_call_arguments.done", "completed"),
    ]
    with client.responses.stream(**request) as stream:
        helped = stream.get_final_response()
    for response in (whole, events[-1].response, helped):
        assert (response.output_text, response.output[1].arguments) == ("Let me see.", '{"city": "Oslo"}')
        assert response.usage.output_tokens == len(runner.script) + 1
        assert response.usage.input_tokens_details.cache_write_tokens == 0


def test_a_responses_own_output_and_a_tools_result_reach_the_next_prompt(client, runner):
    runner.write(f"Let me see.{call_for('Oslo')}")
    output = client.responses.create(model=SMOL, input="Hi", tools=FLAT_TOOLS).output
    result = {"type": "function_call_output", "call_id": output[1].call_id, "output": "Sleet"}
    asked = {"role": "user", "content": [{"type": "input_text", "text": "Weather?"}]}
    cut = client.responses.create(model=SMOL, input=[asked, *output, result], max_output_tokens=2)
    prompt = smol_tokenizer().decode(runner.prompt)
    assert (
        prompt.index("Weather?") < prompt.index("Let me see.") < prompt.index("Oslo") < prompt.index("Sleet")
    )
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")


def test_a_failure_in_mid_response_reaches_the_client(client, runner):
    runner.say(*"abc")
    runner.on_step = lambda chunks: 1 / (2 - chunks[0].sequence.output_length)
    with pytest.raises(openai.APIError, match="division by zero"):
        list(client.responses.create(model=SMOL, input="Hi", stream=True))


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"background": True}, "background"),
        ({"truncation": "auto"}, "truncation"),
        ({"tools": [{"type": "web_search"}]}, "tools[0].type"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "input[0]"),
        ({"input": []}, "input"),
        ({"input": 7}, "input"),
        ({"input": "word " * 600}, "input"),
        ({"reasoning": {"effort": "high"}}, "reasoning.effort"),
        ({"text": {"format": {"type": "xml"}}}, "text.format"),
        ({"temperature": 9}, "temperature"),
        ({"top_k": "many"}, "top_k"),
        ({"tools": [{"type": "function", "name": "a b"}]}, "tools[0].name"),
        ({"tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": []}}, "tool_choice"),
        ({"text": {"verbosity": "low"}}, "text.verbosity"),
        ({"reasoning": {"mode": "pro"}}, "reasoning.mode"),
        ({"reasoning": {"context": "all_turns"}}, "reasoning.context"),
        ({"prompt_cache_options": {"prewarm": True}}, "prompt_cache_options.prewarm"),
    ],
)
def test_what_a_stateless_response_cannot_do_is_refused_by_name(url, fields, param):
    error = error_of(httpx2.post(f"{url}/v1/responses", json={"input": "Hi"} | fields), 400)
    assert (error["param"], param in error["message"]) == (param, True)


def test_what_a_response_would_repeat_must_be_fit_to_send(url):
    body = b'{"input": "Hi", "tool_choice": {"type": "function", "name": "f", "note": "\\ud800"}}'
    response = httpx2.post(f"{url}/v1/responses", content=body, headers={"content-type": "application/json"})
    assert "surrogate" in error_of(response, 400)["message"]


def test_the_samplers_of_chat_serve_here_too(client, runner):
    runner.say(*"abc")
    response = client.responses.create(
        model=SMOL, input="Hi", extra_body={"seed": 5, "top_k": 2, "stop": "c"}
    )
    used = runner.sequences[0].sampling
    assert (used.seed, used.top_k, response.output_text) == (5, 2, "ab")


def test_logprobs_are_the_same_whole_and_streamed(client, runner):
    runner.say("a", *emoji_bytes())
    request = {"model": SMOL, "input": "Hi", "include": ["message.output_text.logprobs"]}
    *_, last = client.responses.create(**request, stream=True)
    for response in (client.responses.create(**request), last.response):
        assert (
            b"".join(bytes(each.bytes) for each in response.output[0].content[0].logprobs).decode() == "a😀"
        )


def test_a_thought_goes_back_with_the_turn_that_it_led_to():
    thought = {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm"}]}
    call = {"type": "function_call", "call_id": "1", "name": "weather", "arguments": "{}"}
    items = [thought, {"role": "assistant", "content": "Wait."}, call]
    [turn] = ResponsesRequest.parse({"input": items}).translate().messages
    assert (turn.reasoning_content, turn.content, len(turn.calls)) == ("Hm", "Wait.", 1)
