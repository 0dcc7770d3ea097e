"""Turns logged requests into the tokens that the target read and wrote, without its weights."""

import random
from dataclasses import dataclass
from itertools import takewhile

from pydantic import ValidationError

from spectre_ray.api.chat_messages import Message
from spectre_ray.api.errors import ApiError
from spectre_ray.api.job import Dialect
from spectre_ray.api.prompts import PromptEncoder
from spectre_ray.api.request_bodies import Conversation
from spectre_ray.api.tool_formats import TOOL_FORMATS
from spectre_ray.models.checkpoint import Checkpoint
from spectre_ray.tools.advise.logs import Log, LoggedRequest
from spectre_ray.tools.records import Skipped

_MAX_ANSWER_TOKENS = 2048


@dataclass(frozen=True)
class Example:
    prompt: list[int]
    answer: list[int]
    max_tokens: int  # more than the answer, if that ends with an end token
    tags: tuple[str, ...]
    was_sampled: bool  # as far as the log says


def choose_examples(
    log: Log, target: Checkpoint, window: int, limit: int
) -> tuple[list[Example], list[Skipped]]:
    """A seeded random sample, in random order, and the requests that it had to pass over."""
    encoder, examples, skipped = PromptEncoder(target, window), list[Example](), {}
    for index in random.Random(0).sample(range(len(log.requests)), len(log.requests)):
        if len(examples) == limit:
            break
        logged = log.requests[index]
        try:
            examples.append(_example(logged, encoder, window, target.end_tokens))
        except ValidationError as error:
            first = error.errors()[0]
            where = ".".join(map(str, first["loc"])) or "the answer"
            skipped[index] = Skipped(logged.place, f"{where}: {first['msg']}")
        except ApiError as error:
            skipped[index] = Skipped(logged.place, error.message)
        except ValueError as error:
            skipped[index] = Skipped(logged.place, str(error))
    return examples, [skipped[index] for index in sorted(skipped)]


def _example(
    logged: LoggedRequest, encoder: PromptEncoder, window: int, end_tokens: frozenset[int]
) -> Example:
    request = logged.request
    prompt = encoder.encode(
        Conversation.model_validate(request).chat() if "messages" in request else request["prompt"]
    )
    if not 0 < len(prompt) < window:
        raise encoder.too_long(str(len(prompt)), "prompt")
    message = Message.model_validate(logged.answer | {"role": "assistant"})
    text = _as_written(message, encoder.dialect(prompt))
    written = encoder.tokenizer.encode(text, add_special_tokens=False).ids
    if not (answer := list(takewhile(lambda token: token not in end_tokens, written))):
        raise ValueError("its answer is empty")

    room = min(window - len(prompt), _MAX_ANSWER_TOKENS)
    if logged.was_cut or len(answer) >= room or not end_tokens:
        answer, max_tokens = answer[:room], min(len(answer), room)
    else:
        answer.append(min(end_tokens))  # a log does not say which it was
        max_tokens = max(len(answer), min(logged.max_tokens or room, room))
    return Example(prompt, answer, max_tokens, logged.tags, logged.was_sampled)


def _as_written(message: Message, dialect: Dialect) -> str:
    """Puts back the reasoning and the tool calls that a server parsed out of the text."""
    text = "".join(part.text for part in message.content)
    if message.reasoning_content:
        opening = "" if dialect.is_thinking else "<think>\n"
        text = f"{opening}{message.reasoning_content.strip()}\n</think>\n\n{text.lstrip()}"
    calls = []
    for call in (each.function.for_template() for each in message.tool_calls):
        if not dialect.tool_format:
            raise ValueError("its answer calls a tool, and the target's template has no tools")
        tool_format = TOOL_FORMATS[dialect.tool_format]
        if tool_format.takes_objects_only and not isinstance(call["arguments"], dict):
            raise ValueError("its answer calls a tool with arguments that are not a JSON object")
        calls.append(tool_format.write(call["name"], call["arguments"]))
    gap = "\n" if calls and text and not text.endswith("\n") else ""
    return text + gap + "\n".join(calls)
