"""Checks the official openai, anthropic and ollama clients against plait and the real SmolLM2.

Each chats, streams, makes a tool call, sends its result, and asks for structured output. The first
two validate every response against their own types.
"""

import argparse
import json
import os
from pathlib import Path
from typing import Any, Literal

import anthropic
import ollama
import openai
import pydantic

from serving import running

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
KEY = "sesame"
QUESTION: Any = [{"role": "user", "content": "What is the capital of France?"}]
WEATHER: Any = [{"role": "user", "content": "What is the weather in Paris? Use the tool."}]
RESULT = "It is 19 degrees and sunny in Paris."
SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string"}},
    "required": ["city"],
    "additionalProperties": False,
}
ABOUT = {"name": "get_weather", "description": "Gives the weather in a city."}
FUNCTION: Any = ABOUT | {"parameters": SCHEMA}
TOOLS: Any = [{"type": "function", "function": FUNCTION}]


class Capital(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid")
    city: str
    continent: Literal["Europe", "Asia", "Africa"]


def check_chat_completions(client: Any) -> None:
    chat, greedy = client.chat.completions, {"model": "any", "max_tokens": 60}
    whole = chat.create(messages=QUESTION, logprobs=True, top_logprobs=2, **greedy).choices[0]
    assert "Paris" in whole.message.content and whole.finish_reason == "stop", whole
    assert "".join(token.token for token in whole.logprobs.content) == whole.message.content
    with chat.stream(messages=QUESTION, stream_options={"include_usage": True}, **greedy) as stream:
        streamed = stream.get_final_completion()
    assert streamed.choices[0].message.content == whole.message.content
    assert streamed.usage.prompt_tokens_details.cached_tokens == streamed.usage.prompt_tokens - 1

    choice = {"type": "function", "function": {"name": "get_weather"}}
    with chat.stream(messages=WEATHER, tools=TOOLS, tool_choice=choice, **greedy) as stream:
        streamed = stream.get_final_completion()
    first = chat.create(messages=WEATHER, tools=TOOLS, tool_choice=choice, **greedy)
    for called in (first.choices[0], streamed.choices[0]):
        (call,) = called.message.tool_calls
        assert "Paris" in json.loads(call.function.arguments)["city"], call
        assert called.finish_reason == "tool_calls"
    result = {"role": "tool", "tool_call_id": call.id, "content": RESULT}
    second = chat.create(messages=[*WEATHER, called.message, result], tools=TOOLS, **greedy)
    assert "19" in second.choices[0].message.content, second
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.total_tokens - 1

    parsed = chat.parse(messages=QUESTION, response_format=Capital, **greedy)
    assert parsed.choices[0].message.parsed.city == "Paris", parsed
    plain = client.completions.create(model="any", prompt="One, two, three,", stop=" five", n=2)
    assert [choice.text for choice in plain.choices] == [" four,"] * 2, plain
    assert [model.id for model in client.models.list()] == [MODEL]


def check_responses(client: Any) -> None:
    responses, greedy = client.responses, {"model": "any", "max_output_tokens": 60}
    whole = responses.create(input=QUESTION[0]["content"], **greedy)
    assert "Paris" in whole.output_text and whole.status == "completed", whole
    with responses.stream(input=QUESTION, **greedy) as stream:
        assert stream.get_final_response().output_text == whole.output_text

    tools = [{"type": "function", "strict": True} | FUNCTION]
    with responses.stream(input=WEATHER, tools=tools, tool_choice="required", **greedy) as stream:
        first = stream.get_final_response()
    (call,) = first.output
    assert "Paris" in json.loads(call.arguments)["city"], call
    result = {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}
    second = responses.create(input=[*WEATHER, call, result], tools=tools, **greedy)
    assert "19" in second.output_text, second
    assert second.usage.input_tokens_details.cached_tokens >= first.usage.total_tokens - 1

    parsed = responses.parse(input=QUESTION, text_format=Capital, **greedy)
    assert parsed.output_parsed.city == "Paris", parsed


def check_messages(client: Any) -> None:
    messages, greedy = client.messages, {"model": "any", "max_tokens": 60}
    whole = messages.create(messages=QUESTION, **greedy)
    assert "Paris" in whole.content[0].text and whole.stop_reason == "end_turn", whole
    with messages.stream(messages=QUESTION, **greedy) as stream:
        assert stream.get_final_text() == whole.content[0].text

    tools, choice = [ABOUT | {"input_schema": SCHEMA}], {"type": "tool", "name": "get_weather"}
    with messages.stream(messages=WEATHER, tools=tools, tool_choice=choice, **greedy) as stream:
        first = stream.get_final_message()
    (call,) = first.content
    assert "Paris" in call.input["city"] and first.stop_reason == "tool_use", first
    result = {"type": "tool_result", "tool_use_id": call.id, "content": RESULT}
    history = [*WEATHER, {"role": "assistant", "content": [call]}]
    history.append({"role": "user", "content": [result]})
    second = messages.create(messages=history, tools=tools, **greedy)
    assert "19" in second.content[0].text, second
    counted = messages.count_tokens(model="any", messages=history, tools=tools).input_tokens
    assert counted == second.usage.input_tokens + second.usage.cache_read_input_tokens

    parsed = messages.parse(messages=QUESTION, output_format=Capital, **greedy)
    assert parsed.parsed_output.city == "Paris", parsed
    assert [model.id for model in client.models.list()] == [MODEL]


def check_ollama(client: Any) -> None:
    greedy = {"model": "any", "options": {"num_predict": 60}}
    whole = client.chat(messages=QUESTION, **greedy)
    assert "Paris" in whole.message.content and whole.done_reason == "stop", whole
    lines = client.chat(messages=QUESTION, stream=True, **greedy)
    assert "".join(line.message.content for line in lines) == whole.message.content
    assert (
        client.generate(prompt=QUESTION[0]["content"], **greedy).response == whole.message.content
    )

    # The API has no tool choice, so the model is shown a call, which it then imitates.
    shown = {"function": {"name": "get_weather", "arguments": {"city": "Rome"}}}
    history = [
        {"role": "user", "content": WEATHER[0]["content"].replace("Paris", "Rome")},
        {"role": "assistant", "tool_calls": [shown]},
        {"role": "tool", "content": "It is 25 degrees and cloudy in Rome."},
        {"role": "assistant", "content": "In Rome it is 25 degrees and cloudy."},
        *WEATHER,
    ]
    first = client.chat(messages=history, tools=TOOLS, **greedy)
    assert first.message.tool_calls[0].function.arguments == {"city": "Paris"}, first
    result = {"role": "tool", "tool_name": "get_weather", "content": RESULT}
    second = client.chat(messages=[*history, first.message, result], tools=TOOLS, **greedy)
    assert "19" in second.message.content, second

    parsed = client.chat(messages=QUESTION, format=Capital.model_json_schema(), **greedy)
    assert Capital.model_validate_json(parsed.message.content).city == "Paris", parsed
    assert [model.model for model in client.list().models] == [MODEL]
    assert client.show("any").modelinfo["llama.context_length"] == 8192


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plait", type=Path, required=True)
    plait = parser.parse_args().plait
    flags = ["--port", 0, "--api-key", KEY, "--temperature", 0, "--no-disk-cache"]
    with running(plait, "serve", MODEL, *flags) as server:
        os.environ["no_proxy"] = "127.0.0.1"
        strict: Any = {"api_key": KEY, "max_retries": 0, "_strict_response_validation": True}
        for check, client in [
            (check_chat_completions, openai.OpenAI(base_url=f"{server.url}/v1", **strict)),
            (check_responses, openai.OpenAI(base_url=f"{server.url}/v1", **strict)),
            (check_messages, anthropic.Anthropic(base_url=server.url, **strict)),
            (check_ollama, ollama.Client(server.url, headers={"authorization": f"Bearer {KEY}"})),
        ]:
            check(client)
            print("ok:", check.__name__.removeprefix("check_"), flush=True)


if __name__ == "__main__":
    main()
