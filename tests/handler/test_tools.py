"""Tool calls, thinking and Responses on the wire, with a scripted runner."""

import json
from contextlib import contextmanager

import httpx2
import openai
import pytest
from transformers import AutoTokenizer

from tests.support.processes import SMOL
from tests.support.scripted import ScriptedRunner, scripted_backend, smol_tokenizer
from tests.support.serving import client_for, error_of, joined, serving, settings_for, user

WEATHER = {"name": "weather", "parameters": {"type": "object", "properties": {"city": {"type": "string"}}}}
TOOLS = [{"type": "function", "function": WEATHER}]
FLAT_TOOLS = [{"type": "function", **WEATHER}]
TURNS = (
    "{{ tools | tojson }}{% for m in messages %}[{{ m.role }}]{{ m.content }}{{ m.tool_calls }}{% endfor %}"
)


def call_for(city):
    return f'<tool_call>\n{{"name": "weather", "arguments": {{"city": "{city}"}}}}\n</tool_call>\n'


def cities(message):
    return [json.loads(call.function.arguments)["city"] for call in message.tool_calls or []]


@contextmanager
def model_with(folder, template, special_tokens):
    tokenizer, runner = AutoTokenizer.from_pretrained(SMOL), ScriptedRunner()
    tokenizer.add_tokens(special_tokens, special_tokens=True)
    tokenizer.chat_template = template
    settings = settings_for(store=str(folder))
    with serving(
        settings, scripted_backend(settings, runner, tokenizer=tokenizer, vocabulary_size=len(tokenizer))
    ) as url:
        yield client_for(url), runner, tokenizer


def test_parallel_calls_whole_and_streamed(chat, runner):
    runner.write(f"Let me see.\n{call_for('Oslo')}{call_for('Rome')}")
    [choice] = chat(tools=TOOLS).choices
    assert (choice.message.content, cities(choice.message)) == ("Let me see.", ["Oslo", "Rome"])
    assert '"name": "weather"' in smol_tokenizer().decode(runner.prompt)
    chunks = list(chat(tools=TOOLS, stream=True))
    assert joined(chunks) == (choice.message.content, choice.finish_reason) == ("Let me see.", "tool_calls")
    calls = [call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or []]
    assert [(call.index, call.type, call.function.name) for call in calls] == [
        (n, "function", "weather") for n in (0, 1)
    ]
    assert len({call.id for call in calls}) == 2
    assert cities(chat(tools=TOOLS, parallel_tool_calls=False).choices[0].message) == ["Oslo"]


def test_with_tool_choice_none_the_model_hears_of_no_tools(chat, runner):
    runner.write(call_for("Oslo"))
    assert chat(tools=TOOLS, tool_choice="none").choices[0].message.content == call_for("Oslo")
    assert "weather" not in smol_tokenizer().decode(runner.prompt)


def test_the_old_functions_get_the_old_reply(chat, runner):
    runner.write(call_for("Oslo"))
    [choice] = chat(functions=[WEATHER], function_call="auto").choices
    assert (choice.finish_reason, choice.message.function_call.name) == ("function_call", "weather")
    assert joined(list(chat(functions=[WEATHER], stream=True))) == ("", "function_call")


@pytest.mark.parametrize(
    ("template", "special_tokens", "said"),
    [
        ("<tool_call>", ["<tool_call>", "</tool_call>"], call_for("Oslo")),
        ("ipython", ["<|python_tag|>"], '<|python_tag|>{"name": "weather", "parameters": {"city": "Oslo"}}'),
        ("[TOOL_CALLS]", ["[TOOL_CALLS]", "[ARGS]"], '[TOOL_CALLS]weather[ARGS]{"city": "Oslo"}'),
    ],
)
def test_each_family_is_known_by_its_template_and_its_markers_survive_decoding(
    tmp_path, template, special_tokens, said
):
    with model_with(tmp_path, TURNS + template, special_tokens) as (client, runner, tokenizer):
        runner.write(said, tokenizer)
        [choice] = client.chat.completions.create(model=SMOL, messages=user("Hi"), tools=TOOLS).choices
    assert (choice.message.content, cities(choice.message)) == (None, ["Oslo"])
    assert tokenizer.decode(runner.prompt).startswith(json.dumps(TOOLS))


def test_thinking_is_kept_out_of_the_answer_and_out_of_the_grammar(tmp_path):
    template = TURNS + "{% if reasoning_effort != 'none' %}<think>\n{% endif %}"
    with model_with(tmp_path, template, ["<think>", "</think>"]) as (client, runner, tokenizer):

        def chat(**fields):
            return client.chat.completions.create(model=SMOL, messages=user("Hi"), **fields)

        runner.write("Let me think\n</think>yes", tokenizer)
        for reply in (chat(), chat(extra_body={"guided_choice": ["yes", "no"]})):
            message = reply.choices[0].message
            assert (message.reasoning_content, message.content) == ("Let me think", "yes")
            assert reply.usage.completion_tokens_details.reasoning_tokens == 5
        assert joined(list(chat(stream=True))) == ("yes", "stop")
        events = list(client.responses.create(model=SMOL, input="Hi", stream=True))
        assert [item.content[0].text for item in events[-1].response.output] == ["Let me think", "yes"]
        chat(reasoning_effort="none")
        assert tokenizer.decode(runner.prompt).endswith("Hi")


@pytest.mark.parametrize(
    "schema",
    [{"type": "array", "uniqueItems": True}, {"$ref": "#/nowhere"}, {"type": "wizard"}, {"enum": []}],
)
def test_a_schema_that_cannot_be_enforced_is_a_400(chat, schema):
    with pytest.raises(openai.BadRequestError, match="cannot be enforced") as refusal:
        chat(
            response_format={"type": "json_schema", "json_schema": {"name": "a", "schema": schema}},
            stream=True,
        )
    assert refusal.value.param == "response_format"


def test_a_schema_that_is_being_compiled_holds_up_no_other_request(chat, runner, monkeypatch):
    from emberline.text.grammar import Grammars

    compile_grammar, meanwhile = Grammars.compile, []
    monkeypatch.setattr(
        Grammars, "compile", lambda *given: meanwhile.append(chat()) or compile_grammar(*given)
    )
    runner.say("a")
    replies = [chat(extra_body={"guided_choice": ["a"]}), *meanwhile]
    assert [reply.choices[0].message.content for reply in replies] == ["a", "a"]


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
        ({"text": {"format": {"type": "xml"}}}, "text.format"),
        ({"temperature": 9}, "temperature"),
    ],
)
def test_what_a_stateless_response_cannot_do_is_refused_by_name(url, fields, param):
    error = error_of(httpx2.post(f"{url}/v1/responses", json={"input": "Hi"} | fields), 400)
    assert (error["param"], param in error["message"]) == (param, True)
