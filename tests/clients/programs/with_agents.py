import asyncio
import json
import sys
from typing import Literal

from agents import Agent, ModelSettings, OpenAIResponsesModel, Runner, function_tool
from openai import AsyncOpenAI
from pydantic import BaseModel

QUESTION = "What is the weather in Oslo?"
asked = []


class Report(BaseModel):
    weather: Literal["Sunshine", "Sleet"]


@function_tool(is_enabled=lambda *_: not asked)  # else so small a model would repeat its call for ever
def weather(city: Literal["Oslo", "Rome"]) -> str:
    """Tells the weather in a city."""
    asked.append(city)
    return "Sleet"


def summary(result):
    items = [item.type for item in result.new_items]
    return {"asked": [asked.pop() for _ in asked[:]], "items": items, "answer": result.final_output.weather}


async def main():
    # The model must be made to call. The SDK lifts `tool_choice` after the first call.
    settings = ModelSettings(temperature=0, max_tokens=200, tool_choice="required", parallel_tool_calls=False)
    model = OpenAIResponsesModel(sys.argv[1], AsyncOpenAI(max_retries=0))
    agent = Agent(
        "Forecaster",
        instructions="Be brief.",
        model=model,
        model_settings=settings,
        tools=[weather],
        output_type=Report,
    )
    whole = summary(await Runner.run(agent, QUESTION))
    streamed = Runner.run_streamed(agent, QUESTION)
    async for _ in streamed.stream_events():
        pass
    print(json.dumps([whole, summary(streamed)]))


asyncio.run(main())
