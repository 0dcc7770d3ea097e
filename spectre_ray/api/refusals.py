"""The fields and routes that ask for something that we do not do, and what to send instead."""

import re
from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from typing import Any, NamedTuple, TypeAlias

from spectre_ray.api.errors import quote
from spectre_ray.api.job import Json

_EMPTY: tuple[Any, ...] = ("", [], {})
_LIKENESS = 0.85  # one slip in a name of about seven letters
_MOST_SLIPS = 1.6  # so that a long name is not near every other with its first word
_LONGEST_NAME = 40


class Refusal(NamedTuple):
    way_out: str
    harmless: tuple[Any, ...] = _EMPTY  # the values that ask for nothing
    ours: str | None = None  # our name for the field; a client may send both, with one value
    kind: type = object  # of the values that are refused, where the name has other uses

    def applies(self, value: Any, fields: Json) -> bool:
        if not isinstance(value, self.kind):
            return False
        inner = value if isinstance(value, dict) else {}
        if inner and all(each in (None, fields.get(key)) for key, each in inner.items()):
            return False  # it only repeats what is in the right place
        harmless = [*self.harmless, *([fields[self.ours]] if self.ours in fields else [])]
        return not any(
            value == each and isinstance(value, bool) == isinstance(each, bool) for each in harmless
        )


Refusals: TypeAlias = Mapping[str, Refusal]


class Spellings:
    """Finds the name that another misspells, in any case and with any separators."""

    def __init__(self, names: Iterable[str]) -> None:
        self._names = {_letters(name): name for name in names}

    def nearest(self, name: str) -> str | None:
        if len(name) > _LONGEST_NAME:
            return None
        given = _letters(name)
        # A name with a word added, such as stream_id, is another name.
        near = [k for k in self._names if -3 <= len(given) - len(k) <= (1 if k in given else 2)]
        swaps = (
            given[:i] + given[i + 1] + given[i] + given[i + 2 :] for i in range(len(given) - 1)
        )
        likeness = max(_LIKENESS, 1 - _MOST_SLIPS / max(len(given), 1))
        matches = get_close_matches(given, near, 1, likeness) or [s for s in swaps if s in near]
        return self._names[matches[0]] if matches else None


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def _refuse(names: str, way_out: str, *harmless: Any, ours: str | None = None) -> Refusals:
    return dict.fromkeys(names.split(), Refusal(way_out, _EMPTY + harmless, ours))


def _lacking(names: str, *harmless: Any) -> Refusals:
    return _refuse(names, "leave it out", *harmless)


def renamed(names: str, ours: str, *harmless: Any) -> Refusals:
    return _refuse(names, f"use {ours}", *harmless, ours=ours)


def _limits(ours: str) -> Refusals:
    names = "max_new_tokens max_output_tokens max_tokens max_tokens_to_sample max_generated_tokens"
    theirs = {
        **renamed(f"{names} max_gen_len max_length max_len", ours),
        **renamed("n_predict num_predict", ours, -1),
    }
    return {name: refusal for name, refusal in theirs.items() if name != ours}


def _schemas(place: str) -> Refusals:
    return {
        **_refuse("json_schema schema response_schema output_schema response_json_schema", place),
        **_refuse("guided_decoding output_format text_format", place),
        **_refuse("format response_mime_type json_mode", place, False, "text", "text/plain"),
    }


def _other_routes(ours: str, schema_place: str) -> Refusals:
    """For a wire format that lacks some fields of chat completions."""
    return {
        **_SAMPLING,
        **_TEMPLATE,
        **_limits(ours),
        **_schemas(schema_place),
        **renamed("max_completion_tokens", ours),
        **_refuse("response_format guided_json", schema_place),
        **_refuse("structured_outputs guided_regex guided_choice guided_grammar", _CHAT_ROUTE),
        **_refuse("grammar ebnf regex functions continue_final_message", _CHAT_ROUTE, False),
        **_refuse("logprobs top_logprobs token_sources", _CHAT_ROUTE, 0, False),
        **_refuse("n", _CHAT_ROUTE, 1),
        **_refuse("add_generation_prompt", _CHAT_ROUTE, True),
    }


SCHEMA_PLACE = 'send response_format: {"type": "json_schema", "json_schema": {"schema": SCHEMA}}'
TOOL_PLACE = 'send {"type": "function", "function": {"name": NAME, "parameters": SCHEMA}}'
_RESPONSES_SCHEMA = 'send text: {"format": {"type": "json_schema", "schema": SCHEMA}}'
_RESPONSES_TOOL = 'send {"type": "function", "name": NAME, "parameters": SCHEMA}'
_ANTHROPIC_SCHEMA = 'send output_config: {"format": {"type": "json_schema", "schema": SCHEMA}}'
_ANTHROPIC_TOOL = 'send {"name": NAME, "input_schema": SCHEMA}'
_SCHEMA_NAMES = "input_schema inputSchema args_schema parameters_schema params"
_SCHEMA_PARTS = "properties required additionalProperties items enum anyOf oneOf allOf $ref $defs"
_THINKING = 'use reasoning_effort, where "none" turns thinking off, or chat_template_kwargs'
_DOCUMENTS = "put their text in a message, or in chat_template_kwargs if the template reads them"
_PLAIN_FORMAT, _PLAIN_VERBOSITY = {"format": {"type": "text"}}, {"verbosity": "medium"}
_PLAIN_TEXT = (*_EMPTY, _PLAIN_FORMAT, _PLAIN_VERBOSITY, {**_PLAIN_FORMAT, **_PLAIN_VERBOSITY})
_CHAT_ROUTE = "use /v1/chat/completions"
_STATELESS = "this server stores no responses, so send the whole conversation in input"

_SAMPLING: Refusals = {
    **renamed("min_new_tokens min_length", "min_tokens", 0),
    **renamed("stop_strings stop_words stop_str stopping_strings", "stop"),
    **renamed("eos_token_id", "stop_token_ids"),
    **renamed("no_stop_trim", "include_stop_str_in_output", False),
    **renamed("repeat_penalty rep_pen", "repetition_penalty", 1),
    **renamed("num_return_sequences candidate_count num_generations n_cmpl", "n", 1),
    **renamed("random_seed sampling_seed sampler_seed", "seed"),
    **renamed("temp", "temperature"),
    **renamed("ban_eos_token", "ignore_eos", False),
    **renamed("streaming", "stream", False),
    **renamed("n_probs top_n_tokens return_logprob", "logprobs", 0, False),
    **renamed("speculative speculate speculative_decoding spec_decode", "speculation", True),
    **renamed("use_speculation enable_speculation allow_speculation", "speculation", True),
    **_refuse("disable_speculation no_speculation", "use speculation: false", False),
    **_refuse("stop_regex", "put the text in stop"),
    **_refuse("bad_words bad_words_ids banned_strings suppress_tokens", "use logit_bias"),
    **_refuse("sequence_bias allowed_token_ids", "use logit_bias"),
    **_refuse(
        "extra_body model_kwargs options parameters sampling_params generation_config nvext",
        "put its fields at the top of the body",
    ),
    **_refuse("prompt_logprobs", "use echo and logprobs on /v1/completions"),
    **_refuse("lora_path lora lora_request adapter_id", "serve the merged weights as a model"),
    **_refuse("truncate_prompt_tokens truncate", "shorten the prompt", False),
    **_lacking("best_of num_beams beam_width length_penalty guidance_scale", 1),
    **_lacking("typical_p typical tfs tfs_z", 1),
    **_lacking("top_a epsilon_cutoff eta_cutoff penalty_alpha no_repeat_ngram_size", 0),
    **_lacking("mirostat mirostat_mode dry_multiplier xtc_probability dynatemp_range", 0),
    **_lacking("top_n_sigma max_time", 0, -1),
    **_lacking("use_beam_search token_healing", False),
    **_lacking("logits_processors custom_logit_processor prompt_embeds moderation"),
    **_lacking("structural_tag guided_whitespace_pattern"),
}

_TEMPLATE: Refusals = {
    **_refuse("documents", _DOCUMENTS),
    **renamed("chat_template_args template_kwargs template_vars", "chat_template_kwargs"),
    **_lacking("chat_template images"),
    **_lacking("add_special_tokens", False),
    **_lacking("thinking_budget thinking_token_budget reasoning_budget", -1),
}

GENERATION: Refusals = {
    **_SAMPLING,
    **_limits("max_tokens"),
    **_schemas(SCHEMA_PLACE),
    **_refuse("output_config", SCHEMA_PLACE),
    **renamed("stop_sequences", "stop"),
    **renamed("include_usage", "stream_options.include_usage", False),
    **renamed("grammar ebnf", "structured_outputs.grammar"),
    **renamed("regex", "structured_outputs.regex"),
    "text": Refusal(f"leave it out, and for a format {SCHEMA_PLACE}", _PLAIN_TEXT, kind=dict),
}

CONVERSATION: Refusals = {
    **_TEMPLATE,
    **_refuse(
        "system system_prompt system_message system_instruction instructions preamble",
        'put it first in messages, as {"role": "system", "content": TEXT}',
    ),
    **_refuse("prompt input inputs contents chat_history history", "put the text in messages"),
    **_refuse("enable_thinking thinking think reasoning", _THINKING),
    **renamed("functions", "tools"),
}

CHAT: Refusals = {
    **GENERATION,
    **CONVERSATION,
    **renamed("function_call", "tool_choice", "none"),
    **_refuse("echo suffix", "use /v1/completions", False),
    **_lacking("include_reasoning", True),
    **_lacking("modalities", ["text"]),
    **_lacking("audio", False),
    "web_search_options": Refusal("leave it out", harmless=()),  # an empty one turns search on
}

COMPLETION: Refusals = {
    **GENERATION,
    **_refuse("messages system system_prompt tools functions chat_template_kwargs", _CHAT_ROUTE),
    **_refuse("tool_choice reasoning_effort", _CHAT_ROUTE, "none", "auto"),
    **renamed("top_logprobs", "logprobs", 0),
    **renamed("return_full_text", "echo", False),
    **_lacking("suffix images"),
    **_lacking("add_special_tokens", True),
}

RESPONSES: Refusals = {
    **_other_routes("max_output_tokens", _RESPONSES_SCHEMA),
    **_refuse("previous_response_id conversation", _STATELESS),
    **_refuse("background", "this server stores no responses, so use stream", False),
    **_refuse("prompt messages", "put the text in input"),
    **renamed("system system_prompt", "instructions"),
    **renamed("stop_sequences", "stop"),
    **renamed("reasoning_effort enable_thinking thinking", "reasoning.effort"),
    **_refuse("output_config", _RESPONSES_SCHEMA),
    **_lacking("context_management"),
}
RESPONSES_ITEM = _refuse("tool_calls", "send each call as an item of the type function_call")
RESPONSES_TOOL = _refuse(f"function schema {_SCHEMA_NAMES} {_SCHEMA_PARTS}", _RESPONSES_TOOL)
RESPONSES_FORMAT = _refuse(f"json_schema {_SCHEMA_NAMES} {_SCHEMA_PARTS}", _RESPONSES_SCHEMA)

ANTHROPIC: Refusals = {
    **_other_routes("max_tokens", _ANTHROPIC_SCHEMA),
    **_refuse("prompt input", "put the text in messages"),
    **renamed("instructions system_prompt", "system"),
    **renamed("reasoning reasoning_effort enable_thinking", "thinking"),
    **renamed("parallel_tool_calls", "tool_choice.disable_parallel_tool_use", True),
    **_refuse("thread", "this server stores no messages, so send the whole conversation"),
    **_lacking("container mcp_servers compaction"),
}
ANTHROPIC_TURN = _refuse("tool_calls", "send each call as a block of the type tool_use")
ANTHROPIC_TOOL = _refuse(f"function parameters {_SCHEMA_PARTS}", _ANTHROPIC_TOOL)

MESSAGE: Refusals = {
    **renamed("function_call", "tool_calls"),
    **_lacking("audio images"),
    **_refuse("prefix partial", "use continue_final_message", False),
}

STRUCTURED_OUTPUTS = _lacking(
    "structural_tag whitespace_pattern disable_additional_properties", False
)
RESPONSE_FORMAT = _refuse(
    f"schema value parameters {_SCHEMA_NAMES} {_SCHEMA_PARTS} grammar regex", SCHEMA_PLACE
)
JSON_SCHEMA = _refuse(f"json_schema parameters {_SCHEMA_NAMES} {_SCHEMA_PARTS}", SCHEMA_PLACE)
FUNCTION = _refuse(f"schema json_schema arguments {_SCHEMA_NAMES} {_SCHEMA_PARTS}", TOOL_PLACE)
TOOL: Refusals = {
    **FUNCTION,
    **_refuse("parameters", TOOL_PLACE),
    **_refuse("strict description", "put it in function", False),
}

_ROUTES = {
    r"/v1/(responses/|conversations)": _STATELESS,
    r"/v1/(chat/completions/|files|uploads|vector_stores|assistants|threads)": "it stores nothing",
    r"/v1/(messages/)?batches": "send the requests side by side, and they are batched as they run",
    r"(/v[12])?/(embed|rerank|score|classify|pooling|moderations)": "its models only generate text",
    r"/v1/(audio|images|videos|realtime|fine_tuning)": "its models only generate text",
    r"/v1/complete$": "use /v1/messages",
    r"/api/|/generate": _CHAT_ROUTE,
    r"/metrics": "Ray exports the fleet's metrics on a port of its own",
    r"/(chat/completions|completions|responses|models)$": "end the base URL with /v1",
    r"/v1/v1/": "leave /v1 off the base URL, since this client adds it",
}


def unserved_route(path: str) -> str | None:
    """What to say of a route that other servers have."""
    reasons = (reason for pattern, reason in _ROUTES.items() if re.match(pattern, path))
    return next((f"this server does not serve {quote(path)}: {each}" for each in reasons), None)
