"""A replica's translator: jobs into engine requests, and outputs into what the gateway needs."""

import asyncio
import secrets

from msgspec import ValidationError, convert
from msgspec.structs import replace

from spectre_ray.api.errors import ApiError
from spectre_ray.api.grammar_check import grammar_fault
from spectre_ray.api.grammars import write_grammar
from spectre_ray.api.job import Chat, Dialect, Job, Json
from spectre_ray.api.prompts import PromptEncoder
from spectre_ray.api.spelling import Speller
from spectre_ray.engine.request import Output, Request, Sampling
from spectre_ray.models.checkpoint import Checkpoint
from spectre_ray.models.fields import ModelError

_CHECKPOINT_DEFAULTS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


class Codec:
    def __init__(self, checkpoint: Checkpoint, max_model_len: int) -> None:
        self.prompts = PromptEncoder(checkpoint, max_model_len)
        self._max_model_len = max_model_len
        self._defaults = _sampling_defaults(checkpoint)
        self._speller = Speller(self.prompts.tokenizer)

    async def request(self, job: Job) -> tuple[Request, Dialect]:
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
        prompts = self.prompts
        chat = job.prompt if isinstance(job.prompt, Chat) else None
        field, tools = ("messages", chat.callable) if chat else ("prompt", None)
        prompt = prompts.encode(job.prompt)
        if not prompt:
            raise ApiError(400, "the prompt is empty", field)
        sampling = Sampling(**self._defaults | job.sampling)
        prompts.check_ids(sampling.logit_bias, "logit_bias")
        room, needed = self._max_model_len - len(prompt), job.max_tokens
        if needed is None:
            needed = max(len(job.resume) + 1, sampling.min_tokens)
        if room < needed:
            raise prompts.too_long(f"{len(prompt)} and the answer needs {needed} more", field)

        dialect = prompts.dialect(prompt) if chat else Dialect()
        request = Request(
            id=secrets.token_hex(8),
            prompt=prompt,
            max_tokens=room if job.max_tokens is None else job.max_tokens,
            sampling=sampling,
            stop=job.stop,
            ignore_eos=job.ignore_eos,
            speculation=job.speculation,
            cache_salt=job.cache_salt,
            resume=job.resume,
            logprobs=job.logprobs,
            score_prompt=job.echo and job.logprobs is not None and not job.resume,
            grammar=write_grammar(job.schema, tools, dialect, prompts.added_token),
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
        return replace(output, scores=list(map(self._speller.spell, output.scores)))


def _unenforceable(fault: str, field: str | None) -> ApiError:
    cause = fault.strip().partition("\n")[0][:300]
    return ApiError(400, f"the schema cannot be enforced: {cause}", field)


def _sampling_defaults(checkpoint: Checkpoint) -> Json:
    config = checkpoint.read_json("generation_config.json", required=False)
    given = {key: config[key] for key in _CHECKPOINT_DEFAULTS if config.get(key) is not None}
    defaults = {"temperature": 1.0} | given
    try:
        convert(defaults, Sampling)
    except ValidationError as error:
        raise ModelError(f"generation_config.json: {error}") from error
    return defaults
