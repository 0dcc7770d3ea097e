"""Makes prompts of real text and of about a wanted length, the same ones for the same seed."""

import random
from collections.abc import Sequence

from spectre_ray.tools import ToolError
from spectre_ray.tools.prompts import Prompt

# Asking the server's tokenizer instead would wake a sleeping model.
_CHARS_PER_TOKEN = 4
MAX_PROMPT_TOKENS = 1_000_000


class PromptMaker:
    def __init__(self, prompts: Sequence[Prompt], seed: int) -> None:
        self._texts = [text for prompt in prompts if (text := _text_of(prompt))]
        self._seed = seed
        if not self._texts:
            raise ToolError("the dataset's messages hold no text; use another --dataset")

    def prompt(self, index: int, tokens: int) -> str:
        """One prompt, behind others if it is too short, so that the model answers that one."""
        rng = random.Random(f"{self._seed}/{index}")
        # The number keeps prompts from sharing a prefix on a server that ignores `cache_salt`.
        opening = f"Request {index + 1}: "
        room = max(tokens * _CHARS_PER_TOKEN - len(opening), _CHARS_PER_TOKEN)
        own = rng.choice(self._texts)
        if len(own) > room:
            # The question is at one end or the other.
            return f"{opening}{_head(own, room // 2)} {_tail(own, room // 2)}"
        parts, room = [own], room - len(own)
        while (room := room - 2) > 0:
            other = rng.choice(self._texts)
            parts.append(_head(other, room))
            room -= len(other)
        return opening + "\n\n".join(reversed(parts))


def _head(text: str, chars: int) -> str:
    return text if len(text) <= chars else text[: chars + 1].rsplit(" ", 1)[0]


def _tail(text: str, chars: int) -> str:
    return text[-chars - 1 :].split(" ", 1)[-1]


def _text_of(prompt: Prompt) -> str:
    texts = []
    for message in prompt.messages:
        content = message["content"]
        for part in content if isinstance(content, list) else [content]:
            texts.append(part.get("text") if isinstance(part, dict) else part)
    return "\n\n".join(text for text in texts if isinstance(text, str)).strip()
