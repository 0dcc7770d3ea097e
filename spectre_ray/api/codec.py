"""A replica's translator: jobs into engine requests, and outputs into what the gateway needs."""

import asyncio
import secrets

from msgspec.structs import replace

from spectre_ray.api.adapter_folders import unloadable
from spectre_ray.api.errors import ApiError
from spectre_ray.api.generation_config import generation_defaults
from spectre_ray.api.grammar_process import cause_of
from spectre_ray.api.grammars import constrain, unenforceable
from spectre_ray.api.job import Chat, Dialect, Job, ToolFormatName
from spectre_ray.api.logprobs import ScoreEncoder
from spectre_ray.api.prompts import PromptEncoder
from spectre_ray.engine.request import ADAPTER_FAULT, Output, Request, Sampling
from spectre_ray.models.checkpoint import Checkpoint

# A job within these is translated in about a millisecond, and most in less than a thread costs.
_SHORT_CHARACTERS, _SHORT_MESSAGES, _SHORT_IDS = 1024, 8, 4096


class Codec:
    def __init__(
        self, checkpoint: Checkpoint, max_model_len: int, tool_format: ToolFormatName | None = None
    ) -> None:
        self.prompts = PromptEncoder(checkpoint, max_model_len, tool_format)
        self._max_model_len = max_model_len
        self._defaults = generation_defaults(checkpoint)
        self._scores = ScoreEncoder(self.prompts.tokenizer)

    async def request(self, job: Job) -> tuple[Request, Dialect]:
        if _is_short(job):
            return self._translate(job)
        request, dialect = await asyncio.to_thread(self._translate, job)
        if not job.constrained_by:
            return request, dialect
        try:
            grammar, unenforced = await constrain(job, dialect, self.prompts.added_token)
        except TimeoutError as error:
            raise ApiError(503, str(error), code="replica_unavailable") from None
        return replace(request, grammar=grammar), replace(dialect, unenforced=unenforced)

    def _translate(self, job: Job) -> tuple[Request, Dialect]:
        """It can take a while, and releases the GIL for most of it."""
        prompts, defaults = self.prompts, self._defaults
        chat = job.prompt if isinstance(job.prompt, Chat) else None
        field = "messages" if chat else "prompt"
        prompt = prompts.encode(job.prompt)
        if not prompt:
            raise ApiError(400, "the prompt is empty", field)
        prompts.check_ids(prompt, field)  # a tokenizer may have tokens that its model lacks
        sampling = Sampling(**defaults.sampling | job.sampling)
        biases = defaults.logit_bias | prompts.call_ban(chat) | sampling.logit_bias
        sampling = replace(sampling, logit_bias=biases)
        prompts.check_ids(sampling.logit_bias, "logit_bias")
        prompts.check_ids(job.stop_token_ids, "stop_token_ids")
        room, needed = self._max_model_len - len(prompt), job.max_tokens
        if needed is None or job.may_fill_window:
            needed = max(len(job.resume) + 1, sampling.min_tokens)
        if room < needed:
            raise prompts.too_long(f"{len(prompt)} and the answer needs {needed} more", field)

        max_tokens = job.max_tokens
        if max_tokens is None:
            max_tokens = max(needed, defaults.max_new_tokens or room)
        request = Request(
            id=secrets.token_hex(8),
            prompt=prompt,
            max_tokens=min(room, max_tokens),
            sampling=sampling,
            stop=job.stop if job.ignore_eos or job.constrained_by else job.stop + defaults.stop,
            stop_token_ids=job.stop_token_ids,
            include_stop=job.include_stop,
            ignore_eos=job.ignore_eos,
            speculation=job.speculation,
            cache_salt=job.cache_salt,
            resume=job.resume,
            prediction=prompts.encode_start(job.prediction) if job.prediction else [],
            logprobs=job.logprobs,
            score_prompt=job.echo and job.logprobs is not None and not job.resume,
            show_special_tokens=self._shows_special_tokens(job),
            token_sources=job.token_sources,
            tenant=job.tenant,
            priority=job.priority,
        )
        return request, prompts.dialect(prompt, chat) if chat else Dialect()

    def present(self, job: Job, output: Output) -> Output:
        if output.error and job.adapter and output.error.startswith(ADAPTER_FAULT):
            raise unloadable(job.adapter, output.error.removeprefix(ADAPTER_FAULT))
        if output.error:
            raise unenforceable(cause_of(output.error), None)
        if job.echo and output.usage.completion_tokens == len(output.tokens):  # the first
            # Scored tokens may include a start token, which the offsets need in the text too.
            prompt = [s.token for s in output.scores[: output.usage.prompt_tokens]] or job.prompt
            echoed = self.prompts.decode(prompt) if isinstance(prompt, list) else prompt
            output = replace(output, text=f"{echoed}{output.text}")
        if not output.scores:
            return output
        is_chat, encode = isinstance(job.prompt, Chat), self._scores.encode
        hidden = [False] * (len(output.scores) - len(output.tokens)) + self._hidden(job, output)
        scores = zip(output.scores, hidden, strict=True)
        return replace(
            output, scores=[encode(each, is_chat, is_hidden) for each, is_hidden in scores]
        )

    def _shows_special_tokens(self, job: Job) -> bool:
        is_parsed = isinstance(job.prompt, Chat) and self.prompts.has_special_markers(job.prompt)
        return job.show_special_tokens or is_parsed

    def _hidden(self, job: Job, output: Output) -> list[bool]:
        """For each of its tokens, whether the text leaves it out."""
        special = set[int]() if self._shows_special_tokens(job) else self.prompts.special_tokens
        hidden = [token in special for token in output.tokens]
        if hidden and output.finish_reason == "stop":
            if isinstance(output.stop_reason, str):
                hidden[-1] &= not job.include_stop
            else:
                hidden[-1] |= output.stop_reason is None or not job.include_stop
        return hidden


def _is_short(job: Job) -> bool:
    """A job with a grammar, tools, tool calls or a template's variables never is."""
    prompt = job.prompt
    if job.constrained_by or len(job.prediction) > _SHORT_CHARACTERS:
        return False
    if not isinstance(prompt, Chat):
        return len(prompt) <= (_SHORT_CHARACTERS if isinstance(prompt, str) else _SHORT_IDS)
    if prompt.variables or prompt.callable or len(prompt.messages) > _SHORT_MESSAGES:
        return False
    fields = [value for message in prompt.messages for value in message.values()]
    return all(isinstance(each, str) for each in fields) and (
        sum(map(len, fields)) <= _SHORT_CHARACTERS
    )
