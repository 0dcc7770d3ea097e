"""A replica's translator: jobs into engine requests, and outputs into what the gateway needs."""

import asyncio
import secrets

from msgspec.structs import replace

from spectre_ray.api.errors import ApiError
from spectre_ray.api.generation_config import generation_defaults
from spectre_ray.api.grammar_check import grammar_fault
from spectre_ray.api.grammars import write_grammar
from spectre_ray.api.job import Chat, Dialect, Job
from spectre_ray.api.logprobs import Speller
from spectre_ray.api.prompts import PromptEncoder
from spectre_ray.engine.request import Output, Request, Sampling
from spectre_ray.models.checkpoint import Checkpoint

# A job within these is translated in about a millisecond, and most in less than a thread costs.
_SHORT_CHARACTERS, _SHORT_MESSAGES, _SHORT_IDS = 1024, 8, 4096


class Codec:
    def __init__(self, checkpoint: Checkpoint, max_model_len: int) -> None:
        self.prompts = PromptEncoder(checkpoint, max_model_len)
        self._max_model_len = max_model_len
        self._defaults = generation_defaults(checkpoint)
        self._speller = Speller(self.prompts.tokenizer)

    async def request(self, job: Job) -> tuple[Request, Dialect]:
        if _is_short(job):
            return self._translate(job)
        request, dialect = await asyncio.to_thread(self._translate, job)
        try:
            fault = request.grammar and await grammar_fault(request.grammar)
        except TimeoutError as error:
            raise ApiError(503, str(error), code="replica_unavailable") from None
        if fault:
            raise _unenforceable(fault, "response_format" if job.schema is not None else "tools")
        return request, dialect

    def _translate(self, job: Job) -> tuple[Request, Dialect]:
        """It can take a while, and releases the GIL for most of it."""
        prompts, defaults = self.prompts, self._defaults
        chat = job.prompt if isinstance(job.prompt, Chat) else None
        field, tools = ("messages", chat.callable) if chat else ("prompt", None)
        prompt = prompts.encode(job.prompt)
        if not prompt:
            raise ApiError(400, "the prompt is empty", field)
        prompts.check_ids(prompt, field)  # a tokenizer may have tokens that its model lacks
        sampling = Sampling(**defaults.sampling | job.sampling)
        sampling = replace(sampling, logit_bias=defaults.logit_bias | sampling.logit_bias)
        prompts.check_ids(sampling.logit_bias, "logit_bias")
        room, needed = self._max_model_len - len(prompt), job.max_tokens
        if needed is None:
            needed = max(len(job.resume) + 1, sampling.min_tokens)
        if room < needed:
            raise prompts.too_long(f"{len(prompt)} and the answer needs {needed} more", field)

        dialect = prompts.dialect(prompt) if chat else Dialect()
        grammar = write_grammar(job.schema, tools, dialect, prompts.added_token)
        max_tokens = job.max_tokens
        if max_tokens is None:
            max_tokens = min(room, max(needed, defaults.max_new_tokens or room))
        request = Request(
            id=secrets.token_hex(8),
            prompt=prompt,
            max_tokens=max_tokens,
            sampling=sampling,
            stop=job.stop if job.ignore_eos or grammar else job.stop + defaults.stop,
            ignore_eos=job.ignore_eos,
            speculation=job.speculation,
            cache_salt=job.cache_salt,
            resume=job.resume,
            prediction=prompts.encode_start(job.prediction) if job.prediction else [],
            logprobs=job.logprobs,
            score_prompt=job.echo and job.logprobs is not None and not job.resume,
            grammar=grammar,
            show_special_tokens=bool(chat) and prompts.has_special_markers,
            token_sources=job.token_sources,
        )
        return request, dialect

    def present(self, job: Job, output: Output) -> Output:
        if output.error:
            raise _unenforceable(output.error, None)
        if job.echo and output.usage.completion_tokens == len(output.tokens):  # the first
            # Scored tokens may include a start token, which the offsets need in the text too.
            prompt = [s.token for s in output.scores[: output.usage.prompt_tokens]] or job.prompt
            echoed = self.prompts.decode(prompt) if isinstance(prompt, list) else prompt
            output = replace(output, text=f"{echoed}{output.text}")
        if not output.scores:
            return output
        is_chat = isinstance(job.prompt, Chat)
        return replace(output, scores=[self._speller.spell(s, is_chat) for s in output.scores])


def _is_short(job: Job) -> bool:
    """A job with a schema, tools, tool calls or a template's variables never is."""
    prompt = job.prompt
    if job.schema is not None or len(job.prediction) > _SHORT_CHARACTERS:
        return False
    if not isinstance(prompt, Chat):
        return len(prompt) <= (_SHORT_CHARACTERS if isinstance(prompt, str) else _SHORT_IDS)
    if prompt.variables or prompt.callable or len(prompt.messages) > _SHORT_MESSAGES:
        return False
    fields = [value for message in prompt.messages for value in message.values()]
    return all(isinstance(each, str) for each in fields) and (
        sum(map(len, fields)) <= _SHORT_CHARACTERS
    )


def _unenforceable(fault: str, field: str | None) -> ApiError:
    cause = fault.strip().partition("\n")[0][:300]
    return ApiError(400, f"the schema cannot be enforced: {cause}", field)
