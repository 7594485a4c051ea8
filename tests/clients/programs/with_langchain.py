import json
import sys
from typing import Literal

from langchain_core.messages import HumanMessage, ToolMessage
from langchain_openai import ChatOpenAI
from pydantic import BaseModel


class Place(BaseModel, extra="forbid"):
    """A city."""

    city: Literal["Paris", "Rome"]
    is_capital: bool


def calls(message):
    return [[call["name"], call["args"]] for call in message.tool_calls]


model = ChatOpenAI(model=sys.argv[1], temperature=0, max_tokens=40, max_retries=0)
question = HumanMessage("What is the capital of France?")
seen = {
    method: model.with_structured_output(Place, method=method).invoke([question]).model_dump()
    for method in ("json_schema", "function_calling")
}

caller = model.bind_tools([Place], tool_choice="any", parallel_tool_calls=False)
called, (first, *rest) = caller.invoke([question]), caller.stream([question])
seen |= {"calls": calls(called), "streamed_calls": calls(sum(rest, first))}
result = ToolMessage("It is.", tool_call_id=called.tool_calls[0]["id"])
seen["after_the_result"] = model.invoke([question, called, result]).content

try:
    model.invoke("word " * 9000)
except Exception as error:
    seen["too_long"] = type(error).__name__
print(json.dumps(seen))
