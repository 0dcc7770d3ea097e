"""Each fast operation matches the reference. The interpreter's bf16 products are wrong, so with no
GPU these are in fp16 and fp32."""

import os
import subprocess
import sys
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

from spectre_ray.kernels.batch import Batch
from spectre_ray.kernels.gpu import attention, library
from spectre_ray.kernels.gpu.checks import compare
from spectre_ray.kernels.gpu.ops import TRITON
from spectre_ray.kernels.gpu.samples import Proportions, Samples
from spectre_ray.kernels.interface import Fp8Scheme
from spectre_ray.kernels.noise import gumbel_argmax, lead
from spectre_ray.kernels.reference import REFERENCE, Draws, Ops, Shard
from tests.support.gpu import DEVICE, FakeGpu, real_flash_attention

HALF = torch.bfloat16 if DEVICE.type == "cuda" else torch.float16
EVEN = Proportions(64, 4, 2, 32, 4096, int8=True, experts=8, top_k=2)
ODD = Proportions(70, 5, 1, 38, 2301, True, True, int8=True, experts=7, top_k=3, rescales=False)
RUNS = {  # (start, tokens) of each sequence
    "decodes on both sides of a page's end": [(30, 1), (31, 1), (32, 1), (63, 1), (64, 1)],
    "verifies across one": [(28, 4), (29, 4), (32, 16)],
    "prefills of whole pages and tiles": [(0, 32), (0, 64), (32, 33)],
    "empty runs first, between and last": [(0, 0), (5, 2), (0, 0), (0, 0), (0, 13), (0, 0)],
    "nothing but padding": [(0, 0)],
    "a long context beside a short one": [(0, 1), (517, 3)],
}
PROMPTS = {
    "prompts among short runs": [(9, 1), (70, 128), (0, 0), (40, 5), (0, 200), (0, 127), (63, 1)],
    "only a prompt": [(0, 130)],
}


@pytest.fixture(autouse=True)
def _few_merging_programs(monkeypatch):
    """As in a large batch, each then takes several heads. The interpreter runs them one by one."""
    monkeypatch.setattr(attention, "_MERGING_PROGRAMS", 20)


def assert_matches(name, cases):
    cases = list(cases)
    assert cases
    for arguments in cases:
        compare(getattr(TRITON, name), getattr(REFERENCE, name), arguments)


def skip_what_this_gpu_lacks(needs_groups):
    if not (FakeGpu().has_fp8_groups if needs_groups else FakeGpu().has_fp8):
        pytest.skip("this GPU has no such FP8 product")


@pytest.mark.parametrize(
    ("model", "dtype"), [(EVEN, HALF), (ODD, torch.float32)], ids=["even", "odd"]
)
@pytest.mark.parametrize("name", [name for name in Ops._fields if name != "fp8_linear"])
def test_an_operation_matches_on_its_start_up_samples(name, model, dtype):
    assert_matches(name, getattr(Samples(model, DEVICE, dtype), name)())


@pytest.mark.parametrize("is_grouped", [False, True], ids=["by rows", "by blocks"])
@pytest.mark.parametrize("name", ["fp8_linear", "int8_linear", "mix_experts"])
def test_fp8_weights_give_what_widened_ones_do(name, is_grouped):
    skip_what_this_gpu_lacks(is_grouped and name == "fp8_linear")
    model = replace(EVEN, int8=False, experts=3, fp8=Fp8Scheme(is_grouped, name == "fp8_linear"))
    cases = getattr(Samples(model, DEVICE, HALF), name)()

    assert_matches(name, (case for case in cases if case[-1].scales is not None))


@pytest.mark.parametrize("is_grouped", [False, True], ids=["by rows", "by blocks"])
def test_rounding_activations_to_fp8_costs_little_and_keeps_rows_apart(is_grouped):
    skip_what_this_gpu_lacks(is_grouped)
    model = replace(EVEN, fp8=Fp8Scheme(is_grouped, rounds_activations=True))
    x, weight = next(Samples(model, DEVICE, HALF).fp8_linear())
    x = x.normal_() * torch.tensor([[1], [300], [0]], device=DEVICE)

    actual, expected = TRITON.fp8_linear(x, weight), REFERENCE.fp8_linear(x, weight)

    assert (actual - expected)[0].float().norm() < 0.08 * expected[0].float().norm()
    assert torch.equal(actual[:1], TRITON.fp8_linear(x[:1], weight))
    assert not actual[2].any()


@pytest.mark.parametrize("runs", RUNS | PROMPTS)
def test_torchs_attention_matches_on_ragged_batches(monkeypatch, runs):
    monkeypatch.setattr(library, "_BLOCKS_AT_ONCE", 2)

    for arguments in Samples(EVEN, DEVICE, HALF).attend((RUNS | PROMPTS)[runs]):
        compare(library.attend, REFERENCE.attend, arguments)
        compare(partial(library.attend_to_prompts, REFERENCE.attend), REFERENCE.attend, arguments)


@pytest.mark.parametrize(
    ("model", "dtype", "is_in_a_graph", "left"),
    [
        (EVEN, HALF, False, 134),
        (EVEN, HALF, True, 464),
        (EVEN, torch.float32, False, 464),
        (ODD, HALF, False, 464),
    ],
    ids=["it can", "in a graph", "in fp32", "with odd heads"],
)
def test_torch_attends_to_prompts_where_it_can(model, dtype, is_in_a_graph, left):
    *others, batch = next(Samples(model, DEVICE, dtype).attend(PROMPTS["prompts among short runs"]))
    seen = []

    def ours(queries, *rest):
        seen.append(len(queries))
        return queries.flatten(1)

    library.attend_to_prompts(ours, *others, Batch(*batch) if is_in_a_graph else batch)

    assert seen == [left]


def test_flash_attention_is_given_only_what_torch_2_11_takes(monkeypatch):
    before_the_star = ["dropout_p", "is_causal", "return_debug_mask"]
    after_it = ["scale", "window_size_left", "window_size_right", "seqused_k", "alibi_slopes"]
    calls = []
    monkeypatch.setattr(
        torch.ops.aten, "_flash_attention_forward", lambda *a, **k: calls.append((a, k)) or [None]
    )

    for window in (0, 9):
        real_flash_attention(*"qkv", library.Lengths("starts", "key starts", "used", 5, 7), window)

    for (arguments, options), reach in zip(calls, [(-1, -1), (8, 0)], strict=True):
        assert arguments == (*"qkv", "starts", "key starts", 5, 7)
        assert {*before_the_star} <= options.keys() <= {*before_the_star, *after_it}
        assert (options["is_causal"], options["seqused_k"]) == (True, "used")
        assert (options["window_size_left"], options["window_size_right"]) == reach


def test_torchs_grouped_product_matches():
    for arguments in Samples(replace(EVEN, int8=False), DEVICE, HALF).mix_experts():
        compare(library.mix_experts, REFERENCE.mix_experts, arguments)


@pytest.mark.parametrize("runs", RUNS)
def test_ragged_batches_are_cached_and_attended_to(runs):
    samples = Samples(replace(ODD, rope=runs != "verifies across one"), DEVICE, torch.float16)

    assert_matches("rotate_and_cache", samples.rotate_and_cache(RUNS[runs]))
    assert_matches("attend", samples.attend(RUNS[runs]))


def test_a_tile_finds_its_sequence_among_more_than_are_searched_at_once(monkeypatch):
    monkeypatch.setattr(attention, "_USUAL_SEQUENCES", 2)

    assert_matches("attend", Samples(ODD, DEVICE, torch.float32).attend([(3, 1), (0, 9)] * 3))


def test_attention_reads_nothing_past_a_sequences_end():
    queries, _, cache, batch = next(Samples(ODD, DEVICE, torch.float32).attend([(0, 35)]))
    is_stale = torch.ones(len(cache.keys), dtype=torch.bool, device=DEVICE)
    is_stale[batch.slots[:35]] = False
    cache.keys[is_stale] = cache.values[is_stale] = torch.nan

    assert TRITON.attend(queries, 0, cache, batch).isfinite().all()


@pytest.mark.parametrize("name", ["normalise", "gate", "int8_linear", "route", "mix_experts"])
def test_no_rows_give_no_rows(name):
    arguments = next(getattr(Samples(EVEN, DEVICE, torch.float16), name)())

    assert_matches(name, [[a[:0] if isinstance(a, torch.Tensor) else a for a in arguments]])


@pytest.mark.parametrize("ops", [TRITON, REFERENCE], ids=["triton", "reference"])
def test_a_gpu_draws_the_same_noise_as_a_cpu(ops):
    random, count = np.random.default_rng(0), 12
    logits = random.standard_normal((count, 2500), np.float32)
    keys = random.integers(2**64, size=count, dtype=np.uint64)
    indices = np.arange(count + 1, dtype=np.int32)
    columns = indices[:-1], keys.view(np.int64), np.full(count, 0.5, np.float32)
    columns += np.full(count, -np.inf, np.float32), np.full(count, -1, np.int32), indices
    draws = Draws(*(torch.tensor(column, device=DEVICE) for column in columns))

    tokens, leads = ops.pick(torch.tensor(logits, device=DEVICE), draws)

    expected = [gumbel_argmax(row * 2, key) for row, key in zip(logits, keys, strict=True)]
    assert tokens.tolist() == expected != logits.argmax(axis=1).tolist()
    hosts = [lead(*each, 0.5) for each in zip(logits, expected, keys, strict=True)]
    assert leads.tolist() == pytest.approx(hosts, rel=1e-4)


def test_ranks_that_each_pick_among_their_own_columns_agree_with_one():
    logits, draws, _ = next(Samples(EVEN, DEVICE, HALF).pick())
    shared = []

    def all_gather(candidates):
        shared.append(candidates)
        return torch.cat(shared, dim=1)

    for first, columns in zip((0, 2048), logits.chunk(2, dim=1), strict=True):
        picked = TRITON.pick(columns, draws, Shard(first, all_gather))

    torch.testing.assert_close(picked, REFERENCE.pick(logits, draws), rtol=1e-4, atol=0)
    assert picked[0].max() >= 2048


@pytest.mark.filterwarnings("ignore:divide by zero")
def test_logits_that_are_not_numbers_still_give_a_token():
    logits, draws, _ = next(Samples(ODD, DEVICE, torch.float16).pick())
    tokens, _ = TRITON.pick(logits.fill_(torch.nan), draws)

    assert all(0 <= token < ODD.vocab_size for token in tokens[draws.starts[:-1]].tolist())


@pytest.mark.parametrize("capability", [pytest.param(80, marks=pytest.mark.extended), 90])
def test_every_kernel_compiles_ahead_of_time(capability, tmp_path, pytestconfig):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.kernels.ahead_of_time", str(capability)]
    result = subprocess.run(
        command, cwd=pytestconfig.rootpath, env=environment, capture_output=True, text=True
    )

    assert result.returncode == 0, result.stderr
    compiled = {line.split()[0] for line in result.stdout.splitlines()}
    assert compiled == {
        *("_normalise", "_gate", "_rotate_and_cache", "_attend", "_merge", "_int8_linear"),
        *("_route", "_group", "_grouped_linear", "_pick_in_chunk", "_verify"),
        "_penalise",
        *["_to_fp8"] * (capability >= 89),
    }
