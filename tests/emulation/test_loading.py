"""An emulated engine over a real tokenizer."""

import json
import re
import subprocess
import sys
import time

import pytest
from tokenizers import Tokenizer, models

from spectre_ray.api.grammars import write_grammar
from spectre_ray.api.job import Dialect
from spectre_ray.controller.policy import Policy
from spectre_ray.emulation.costs import typed
from spectre_ray.emulation.loading import Emulation, emulated_engine
from spectre_ray.engine.engine import Limits
from spectre_ray.models.fields import ModelError
from tests.engine.driving import answers
from tests.support.checkpoints import END_TOKEN, byte_tokenizer
from tests.support.memory_fleet import LIMITS, make_request, paired, plain

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "pattern": "^[a-zA-Z]{40}$"},
        "ok": {"type": "boolean"},
    },
    "required": ["name", "ok"],
    "additionalProperties": False,
}


def emulated(pass_ms=0.001, tokenizer=None, **emulation):
    emulation = Emulation(typed({1: pass_ms, 96: pass_ms}, on_gpu=True), **emulation)
    tokenizer = tokenizer or byte_tokenizer()
    return emulated_engine(tokenizer, frozenset([END_TOKEN]), emulation, Limits(**LIMITS))


def test_an_answer_is_plain_letters_and_runs_to_its_limit():
    answer = answers(emulated(), make_request(max_tokens=240, ignore_eos=False))["r0"]

    assert re.fullmatch("[a-zA-Z]{240}", answer.text)
    assert answer.finish_reason == "length"


def test_each_pass_takes_at_least_what_its_costs_say():
    engine, started = emulated(pass_ms=20), time.monotonic()
    answers(engine, make_request(max_tokens=5))
    assert time.monotonic() - started >= 0.1


@pytest.mark.parametrize("acceptance", [0, 1])
@pytest.mark.parametrize("policy", [Policy.ORDINARY, Policy.PARALLEL, Policy.AUTO])
def test_a_grammar_is_obeyed_with_the_same_text_whatever_is_drafted(policy, acceptance):
    grammar = write_grammar(SCHEMA, None, Dialect(), lambda _: None)
    request = make_request(max_tokens=200, grammar=grammar, ignore_eos=False)
    engines = emulated(), emulated(acceptance=acceptance)
    fleet, target, _ = paired(*engines, policy=policy, is_async=True)
    target.submit(request)
    fleet.run()

    answer = fleet.answer("r0")
    assert (answer.text, answer.finish_reason) == (plain(emulated(), request).text, "stop")
    assert list(json.loads(answer.text)) == ["name", "ok"]
    assert target.status.totals.draft_steps
    assert (answer.usage.accepted > 3) == acceptance


def test_a_prompt_and_its_answer_are_scored_as_certain():
    request = make_request(0, 5, prompt_tokens=150, logprobs=1, score_prompt=True)
    answer = answers(emulated(), request)["r0"]

    assert [score.token for score in answer.scores] == request.prompt + answer.tokens
    assert [score.logprob for score in answer.scores] == [None] + [0] * 154


def test_a_tokenizer_without_words_is_refused():
    with pytest.raises(ModelError, match="no words"):
        emulated(tokenizer=Tokenizer(models.WordLevel({"1": 0, "a": 1, "?": 2}, "?")))


def test_it_imports_no_torch():
    program = "import sys, spectre_ray.emulation.loading; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0
