"""A checkpoint's tokenizer and chat templates, as transformers reads them.

Its rules span five files and a class for each family, so we call it. Importing it takes seconds, so
the result is kept on disk under a digest of all that it depends on: one process on a machine pays.
"""

import hashlib
import os
import re
from contextlib import suppress
from functools import cache, partial
from importlib.metadata import version
from json import dumps
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from huggingface_hub import constants
from llguidance import LLTokenizer
from msgspec import DecodeError, Struct, convert, json
from tokenizers import Tokenizer

from spectre_ray.models.fields import ChatTemplateError, ModelError, first_line
from spectre_ray.models.hub import check_not_placeholder, hub_id
from spectre_ray.models.turns import ChatFormat

TOKENIZER_FILES = (
    "config.json",
    "tokenizer*.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
)
"""All that transformers reads, where there is a tokenizer.json."""

_TURN_ENDS = (
    "<|im_end|>", "<|eot_id|>", "<|eot|>", "<|EOT|>", "<end_of_turn>", "<|end_of_turn|>",
    "<|endofturn|>", "<|END_OF_TURN_TOKEN|>",
)  # fmt: skip
_MARKER = re.compile(r"<.+>|\[.+\]")


class Tokenization(Struct, frozen=True, weakref=True):
    tokenizer_json: str
    special_tokens: dict[str, str]  # such as "eos_token": "</s>"
    templates: dict[str, str]  # by name; the usual one is "default"
    # Kept too, as finding them means building the tokenizer.
    vocabulary_digest: str
    turn_ends: list[int]
    chat_format: ChatFormat
    spells_bytes: bool  # each token stands for some, so that it can pair through text


_IN_USE = WeakValueDictionary[Path, Tokenization]()  # so a family's checkpoints hold one copy


def read_tokenization(folder: Path, template_file: Path | None = None) -> Tokenization:
    check_not_placeholder(folder / "tokenizer.json")
    if not (folder / "tokenizer.json").is_file():  # transformers might make up an empty one
        raise ModelError(
            f"{folder} has no tokenizer.json; write one with transformers: "
            "AutoTokenizer.from_pretrained(MODEL).save_pretrained(FOLDER)"
        )
    template = _read_template(template_file) if template_file else None
    name = f"{_digest(folder, template)}.json"
    kept = Path(constants.HF_ASSETS_CACHE, "spectre-ray", "tokenizers", name)
    tokenization = _IN_USE[kept] = _IN_USE.get(kept) or _kept_or_asked(kept, folder, template)
    return tokenization


def _read_template(path: Path) -> str:
    try:
        template = path.read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise ChatTemplateError(
            f"cannot read the chat template {path} as UTF-8 text: {error}"
        ) from None
    if "messages" not in template or re.match(r'\s*{\s*"', template):
        raise ChatTemplateError(f"{path} is not a Jinja template that writes `messages`")
    return template


def _kept_or_asked(kept: Path, folder: Path, template: str | None) -> Tokenization:
    with suppress(OSError, DecodeError):
        return json.decode(kept.read_bytes(), type=Tokenization)
    tokenization = _ask_transformers(folder, template)
    with suppress(OSError):  # without a cache, each process asks
        kept.parent.mkdir(parents=True, exist_ok=True)
        draft = kept.with_suffix(f".{os.getpid()}")
        draft.write_bytes(json.encode(tokenization))
        draft.replace(kept)
    return tokenization


@cache
def _versions() -> tuple[str, str]:
    """Each look-up searches the installed packages."""
    return version("transformers"), version("tokenizers")


def _digest(folder: Path, template: str | None) -> str:
    inputs = [*_versions(), hub_id(folder), template]
    for path in [
        Path(__file__),
        Path(__file__).with_name("turns.py"),
        *sorted(path for name in TOKENIZER_FILES for path in folder.glob(name)),
    ]:
        check_not_placeholder(path)
        try:
            inputs += [path.name, hashlib.sha256(_what_counts(path)).hexdigest()]
        except OSError as error:
            raise ModelError(f"cannot read {path}: {error}") from error
    return hashlib.sha256(json.encode(inputs)).hexdigest()


def _what_counts(path: Path) -> bytes:
    """A config's numbers choose no tokenizer, so a family's sizes and fine-tunes share a digest."""
    content = path.read_bytes()
    if path.name == "config.json":
        with suppress(DecodeError, UnicodeError):
            config = json.decode(content, type=dict[str, Any])
            config.pop("_name_or_path", None)  # which `_ask_transformers` replaces
            return json.encode({k: v for k, v in config.items() if type(v) not in (int, float)})
    return content


def _ask_transformers(folder: Path, template: str | None) -> Tokenization:
    from transformers import AutoConfig, AutoTokenizer

    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        config.name_or_path = hub_id(folder) or str(folder)  # some tokenizers are chosen by it
        theirs: Any = AutoTokenizer.from_pretrained(
            folder, config=config, trust_remote_code=False, mistral_format=False
        )
    except Exception as error:  # of as many kinds as there are tokenizers
        raise ModelError(
            f"transformers cannot read {folder}/tokenizer.json with the configs beside it: "
            f"{first_line(error)}"
        ) from error
    if not theirs.is_fast:
        raise ModelError(
            f"its tokenizer is a {type(theirs).__name__}, which runs in Python; "
            'if tokenizer.json is right, set "tokenizer_class" to "TokenizersBackend"'
        )
    if theirs.split_special_tokens:
        raise ModelError(
            "tokenizer_config.json has split_special_tokens true, "
            "so no prompt could hold a marker; remove it"
        )
    theirs.backend_tokenizer.no_truncation()
    theirs.backend_tokenizer.no_padding()
    theirs.chat_template = template or theirs.chat_template or _processors_template(folder)
    return tokenization_of(theirs, _with_every_split(theirs.backend_tokenizer.to_str(), folder))


def tokenization_of(theirs: Any, tokenizer_json: str) -> Tokenization:
    """Of one of transformers' tokenizers, which it leaves as it is."""
    templates = theirs.chat_template or {}
    try:
        named = convert(
            {"default": templates} if isinstance(templates, str) else templates, dict[str, str]
        )
    except DecodeError:
        raise ModelError(
            f"tokenizer_config.json has chat_template {templates!r:.100}; it must be text"
        ) from None
    tokenizer, special = Tokenizer.from_str(tokenizer_json), theirs.special_tokens_map
    markers = _markers(tokenizer)
    words = sorted(item for item in tokenizer.get_vocab().items() if item[0] not in markers)
    vocabulary = hashlib.sha256(dumps(words).encode()).hexdigest()
    render = partial(theirs.apply_chat_template, tokenize=False, add_generation_prompt=True)
    chat_format = ChatFormat.of(render, markers)
    spellings = [special[key] for key in ("eos_token", "eot_token") if key in special]
    spellings += [end for end in _TURN_ENDS if any(end in each for each in named.values())]
    ends = [end for end in map(tokenizer.token_to_id, spellings) if end is not None]
    spells_bytes = _spells_bytes(tokenizer_json)
    return Tokenization(tokenizer_json, special, named, vocabulary, ends, chat_format, spells_bytes)


def _processors_template(folder: Path) -> object:
    """Where some multimodal checkpoints keep theirs."""
    if not (path := folder / "chat_template.json").exists():
        return None
    try:
        return json.decode(path.read_bytes(), type=dict[str, Any]).get("chat_template")
    except DecodeError as error:
        raise ModelError(f"cannot read {path}: {error}") from None


def _markers(tokenizer: Tokenizer) -> set[str]:
    """The added tokens that are not words. A fine-tune may add or rename some."""
    added = tokenizer.get_added_tokens_decoder().values()
    return {each.content for each in added if each.special or _MARKER.fullmatch(each.content)}


def _spells_bytes(tokenizer_json: str) -> bool:
    try:
        LLTokenizer(tokenizer_json, slices=[]).tokenize_bytes(
            "\U0001d11e".encode() + bytes(range(256))
        )
    except BaseException as error:  # of which a panic in its Rust is one
        if isinstance(error, KeyboardInterrupt | SystemExit):
            raise
        return False
    return True


def _with_every_split(tokenizer_json: str, folder: Path) -> str:
    """Our one departure. A class may keep only its own step of the file's pre-tokenizer, as GPT-2's
    drops SmolLM2's split of digits. The model was trained with all the steps."""
    tokenizer = json.decode(tokenizer_json)
    stored = json.decode((folder / "tokenizer.json").read_bytes()).get("pre_tokenizer") or {}
    if tokenizer["pre_tokenizer"] not in stored.get("pretokenizers", ()):
        return tokenizer_json
    return json.encode(tokenizer | {"pre_tokenizer": stored}).decode()
