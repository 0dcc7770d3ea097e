"""SmolLM2-360M under `vllm serve` borrows from a fleet that has only SmolLM2-135M."""

import os
import signal

import pytest

from spectre_ray.controller.policy import Policy
from spectre_ray.engine.request import Request
from spectre_ray.models.checkpoint import Checkpoint
from tests.support.memory_fleet import make_engine, paired
from tests.support.real_fleet import Served, eventually
from tests.support.vllm_server import VllmServer, install_plugin, needs_vllm

pytestmark = [pytest.mark.fleet, pytest.mark.extended, pytest.mark.weights, needs_vllm]

LARGE, SMALL = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("360M", "135M"))
QUESTIONS = [
    "Why is the sky blue?",
    "Write a Python function that tells whether a number is prime.",
    "Give me three tips for a job interview.",
    "Write a short story about a lighthouse keeper.",
]
TOKENS = 48


@pytest.mark.timeout(1800)
def test_vllm_accepts_as_many_drafts_as_our_engine_and_its_text_is_unchanged(tmp_path):
    large, small = (Checkpoint.fetch(name, None, weights=True) for name in (LARGE, SMALL))
    chats = (f"<|im_start|>user\n{each}<|im_end|>\n<|im_start|>assistant\n" for each in QUESTIONS)
    prompts = [large.tokenizer().encode(each).ids for each in chats]
    flags, asked = ("--kv-cache-memory-bytes", "300000000"), {"max_tokens": TOKENS}

    plugin = install_plugin(tmp_path / "plugin")
    with (
        Served(tmp_path, {"models": [{"name": "tail", "source": SMALL, "threads": 1}]}) as fleet,
        VllmServer(tmp_path, LARGE, "big", *flags) as plain,
        VllmServer(tmp_path, LARGE, "big", *flags, plugin=plugin, fleet=fleet.url) as vllm,
    ):
        fleet.wait_until_listening()
        plain.wait_until_healthy()
        vllm.wait_until_healthy()
        eventually(lambda: fleet.pairings("big"))
        expected = [plain.text("big", prompt=each, **asked) for each in prompts]
        assert [vllm.text("big", prompt=each, **asked) for each in prompts] == expected
        accepted, verified = vllm.drafts()
        print(fleet.spectre("status"))
        print(vllm.spectre("bench", "--peer-url", plain.url, "--limit", "1", "--max-tokens", "8"))

        pid = fleet.replica("tail")["pid"]
        text, _ = vllm.interrupted(
            "big", lambda: os.kill(pid, signal.SIGKILL), prompt=prompts[3], **asked
        )
        assert text == expected[3]
        eventually(lambda: vllm.output.count("Now borrowing tail") > 1, 300)

    engines = make_engine(large.folder, threads=2), make_engine(small.folder, threads=2)
    ours, target, _ = paired(*engines, policy=Policy.ORDINARY)
    usages = []
    for number, prompt in enumerate(prompts):
        target.submit(Request(str(number), prompt, TOKENS, ignore_eos=True))
        ours.run()
        usages.append(ours.answer(str(number)).usage)
    own = sum(each.accepted for each in usages), sum(each.drafted for each in usages)
    print("Drafts accepted, and verified: by vLLM", (accepted, verified), "and by our engine", own)
    assert accepted / verified == pytest.approx(own[0] / own[1], rel=0.1)
