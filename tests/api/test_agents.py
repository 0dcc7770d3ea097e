"""Agent frameworks finish a task of two tool calls, with nothing changed but their base URL.

The model is a script. To run the same tasks on a real one, such as SmolLM3-3B, serve it on this
machine and set SPECTRE_TEST_URL (http://127.0.0.1:8000) and SPECTRE_TEST_MODEL.
"""

import asyncio
import json
import os
import re
import socket
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from spectre_ray.api.access import is_loopback
from spectre_ray.api.tool_formats import TOOL_FORMATS
from tests.support.local_model import listening
from tests.support.templates import THINKER

QUESTION = "Use the tools to get the temperature and the wind in Oslo. Then say both in a sentence."
FACTS = {"get_temperature": "17 degrees", "get_wind": "23 km/h"}
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTIONS = [{"name": name, "description": f"Get a city's {name[4:]}"} for name in FACTS]
TOOLS = [{"type": "function", "function": each | {"parameters": CITY}} for each in FUNCTIONS]
MAX_TURNS = 5

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:pydantic")  # about LiteLLM's own types


@pytest.fixture(scope="module", autouse=True)
def _nothing_but_loopback():
    """Each library is imported in its task, after this."""
    resolve, strangers = socket.getaddrinfo, []

    def resolve_loopback(host, *arguments, **options):
        if not is_loopback(os.fsdecode(host)):
            strangers.append(host)
            raise socket.gaierror(f"{host} is not loopback")
        return resolve(host, *arguments, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(socket, "getaddrinfo", resolve_loopback)
        patch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
        patch.setenv("LANGSMITH_TRACING", "false")
        patch.setenv("LANGCHAIN_TRACING_V2", "false")
        patch.setenv("LITELLM_LOCAL_MODEL_COST_MAP", "True")
        patch.setenv("LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS", "True")
        patch.setenv("LITELLM_MODE", "PRODUCTION")  # or it reads any .env file that it finds
        patch.setenv("OPENAI_API_KEY", "none")
        patch.setenv("ANTHROPIC_API_KEY", "none")
        yield
    assert strangers == []


@dataclass
class Task:
    url: str
    model: str
    stream: bool
    extra: dict = field(default_factory=dict)  # fields for each body
    thinks: bool = True
    calls: list = field(default_factory=list)

    @property
    def effort(self):
        return {} if self.thinks else {"reasoning_effort": "none"}

    def call(self, name, city):
        self.calls.append((name, city))
        return FACTS[name]


def with_agents_sdk(task):
    import agents
    from openai import AsyncOpenAI

    agents.set_tracing_disabled(True)

    @agents.function_tool
    def get_temperature(city: str) -> str:
        """Get a city's temperature"""
        return task.call("get_temperature", city)

    @agents.function_tool
    def get_wind(city: str) -> str:
        """Get a city's wind"""
        return task.call("get_wind", city)

    async def run():
        reasoning = None if task.thinks else {"effort": "none"}
        settings = agents.ModelSettings(reasoning=reasoning, extra_body=task.extra or None)
        agent = agents.Agent(
            "Forecaster",
            model=task.model,
            model_settings=settings,
            tools=[get_temperature, get_wind],
        )
        async with AsyncOpenAI(base_url=f"{task.url}/v1") as client:
            config = agents.RunConfig(model_provider=agents.OpenAIProvider(openai_client=client))
            options = {"max_turns": MAX_TURNS, "run_config": config}
            if not task.stream:
                return await agents.Runner.run(agent, QUESTION, **options)
            result = agents.Runner.run_streamed(agent, QUESTION, **options)
            async for _ in result.stream_events():
                pass
            return result

    return asyncio.run(run()).final_output


def with_anthropic(task):
    from anthropic import Anthropic

    messages = [{"role": "user", "content": QUESTION}]
    ask = {"model": task.model, "max_tokens": 1024, "messages": messages, "extra_body": task.extra}
    ask["tools"] = [each | {"input_schema": CITY} for each in FUNCTIONS]
    with Anthropic(base_url=task.url) as client:
        for _ in range(MAX_TURNS):
            if task.stream:
                with client.messages.stream(**ask) as stream:
                    message = stream.get_final_message()
            else:
                message = client.messages.create(**ask)
            if message.stop_reason != "tool_use":
                return message.content[0].text
            results = [
                {
                    "type": "tool_result",
                    "tool_use_id": use.id,
                    "content": task.call(use.name, **use.input),
                }
                for use in message.content
                if use.type == "tool_use"
            ]
            messages += [{"role": "assistant", "content": message.content}]
            messages += [{"role": "user", "content": results}]
    return None


def with_langchain(task):
    from langchain_core.messages import ToolMessage
    from langchain_openai import ChatOpenAI

    options = {"base_url": f"{task.url}/v1", "extra_body": task.extra, "streaming": task.stream}
    model = ChatOpenAI(model=task.model, **options, **task.effort).bind_tools(TOOLS)
    messages = [QUESTION]
    for _ in range(MAX_TURNS):
        messages.append(message := model.invoke(messages))
        if not message.tool_calls:
            return message.text
        for call in message.tool_calls:
            result = task.call(call["name"], **call["args"])
            messages.append(ToolMessage(result, tool_call_id=call["id"]))
    return None


def with_litellm(task):
    import litellm

    litellm.telemetry, litellm.disable_hf_tokenizer_download = False, True
    litellm.disable_token_counter = True  # which may fetch a tiktoken vocabulary
    messages = [{"role": "user", "content": QUESTION}]
    ask = {"api_base": f"{task.url}/v1", "tools": TOOLS, "extra_body": task.extra | task.effort}
    for _ in range(MAX_TURNS):
        response = litellm.completion(f"openai/{task.model}", messages, stream=task.stream, **ask)
        if task.stream:
            response = litellm.stream_chunk_builder(list(response))
        messages.append(message := response.choices[0].message)
        if not message.tool_calls:
            return message.content
        for call in message.tool_calls:
            result = task.call(call.function.name, **json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return None


CLIENTS = [with_agents_sdk, with_anthropic, with_langchain, with_litellm]


def forecaster(prompt):
    """Moves on only once its prompt has both the last call and its result."""
    thought = "" if prompt.endswith("</think>\n") else "<think>Let me see.</think>\n"
    for name, fact in FACTS.items():
        call = TOOL_FORMATS["hermes"].write(name, {"city": "Oslo"})
        if call not in prompt or fact not in prompt:
            return thought + call
    return thought + " and ".join(FACTS.values())


@pytest.fixture(scope="module")
def url(model_with):
    with listening(model_with(THINKER, forecaster).app) as url:
        yield url


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("client", CLIENTS)
def test_a_client_finishes_the_task(url, client, stream):
    task = Task(url, "m", stream)
    assert client(task) == "17 degrees and 23 km/h"
    assert task.calls == [(name, "Oslo") for name in FACTS]


@pytest.mark.parametrize("client", CLIENTS)
def test_the_steps_for_a_real_model_work_on_the_script(url, client):
    check_with_and_without_speculation(client, url, "m")


def test_the_manuals_snippets_need_only_a_base_url(model_with, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/clients.md").read_text().partition("## Coming")[0]
    snippets = re.findall(r"(?s)```python\n(.*?)```", page)
    model = model_with(THINKER, "Hello")
    with listening(model.app) as url:
        monkeypatch.setenv("OPENAI_BASE_URL", f"{url}/v1")
        monkeypatch.setenv("ANTHROPIC_BASE_URL", url)
        for snippet in snippets:
            exec(snippet.replace("smollm3", "m"), {})
    assert len(model.prompts) == len(snippets) + 1 == 6  # the first makes two requests


@pytest.mark.extended
@pytest.mark.weights
@pytest.mark.timeout(1200)
@pytest.mark.skipif("SPECTRE_TEST_URL" not in os.environ, reason="needs a fleet with a tool model")
@pytest.mark.parametrize("client", CLIENTS)
def test_a_real_model_finishes_the_task_alike_with_speculation_off(client):
    url, model = os.environ["SPECTRE_TEST_URL"], os.environ["SPECTRE_TEST_MODEL"]
    check_with_and_without_speculation(client, url, model)


def check_with_and_without_speculation(client, url, model):
    outcomes = []
    for stream, speculation in ((False, True), (True, True), (False, False)):
        extra = {"temperature": 0, "speculation": speculation}
        task = Task(url, model, stream, extra, thinks=False)
        text = client(task)
        assert sorted(task.calls) == [(name, "Oslo") for name in FACTS], text
        assert all(fact.split()[0] in text for fact in FACTS.values()), text
        outcomes.append(text)
    assert outcomes == [outcomes[0]] * 3
