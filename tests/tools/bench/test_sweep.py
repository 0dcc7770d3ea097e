import asyncio
import json
import signal

import httpx2
import pytest

from tests.tools.bench.mock_server import invoke


@pytest.fixture
def sweep(server, tmp_path):
    def sweep(*args, exit_code=0):
        result = invoke(*args, "--json", tmp_path / "out.json")
        assert result.exit_code == exit_code, result.output
        return json.loads((tmp_path / "out.json").read_text())

    return sweep


def dataset(path, *categories):
    path.write_text("\n".join(json.dumps({"prompt": "a", "category": c}) for c in categories))
    return path


def after(server, chats, event):
    answer = server.answer
    server.answer = lambda arm: event() if len(server.chats) > chats else answer(arm)


async def refuse():
    return httpx2.Response(500, json={"error": {"message": "replica died"}})


async def press_ctrl_c():
    signal.raise_signal(signal.SIGINT)
    await asyncio.Event().wait()


async def terminate():
    signal.raise_signal(signal.SIGTERM)
    await asyncio.Event().wait()


def test_every_combination_of_values_is_one_cell(server, sweep, tmp_path):
    a, b = dataset(tmp_path / "a,1", "x", "y"), dataset(tmp_path / "b", "x", "y")
    flags = ["--temperature", "0,0.5", "--concurrency", "1, 2", "--concurrency", "2"]
    cells = sweep("--dataset", a, "--dataset", b, *flags)["cells"]
    assert [(c["dataset"], c["temperature"], c["concurrency"]) for c in cells] == [
        (str(path), t, n) for path in (a, b) for t in (0, 0.5) for n in (1, 2)
    ]
    assert [len(cell["arms"]["plain"]) for cell in cells] == [2, 1] * 4
    assert [body["temperature"] for _, body in server.chats] == ([0] * 12 + [0.5] * 12) * 2


@pytest.mark.parametrize("value", ["0", "1,", "1.5", "two"])
def test_a_concurrency_that_does_not_parse_is_a_usage_error(server, value):
    assert invoke("--concurrency", value).exit_code == 2


def test_policies_rotate_with_the_other_arms_and_share_no_cache(server, sweep):
    sweep("--policy", "ordinary,auto", "--limit", 2, "--peer-url", "127.0.0.1:8080")
    a, b, c, d = "plain", "ordinary", "auto", "peer"
    assert server.arms() == [a, b, c, d, a, b, c, d, b, c, d, a]
    assert len({body["cache_salt"] for _, body in server.chats}) == 12


def test_each_policy_gets_its_own_share_of_the_counters(sweep):
    report = sweep("--policy", "ordinary,parallel,auto", "--limit", 2)
    assert [wave["totals"]["rounds"] for wave in report["cells"][0]["arms"]["parallel"]] == [2, 2]
    equations = report["figures"][0]["equations"]
    predicted = {arm: equation["predicted_tokens_per_s"] for arm, equation in equations.items()}
    assert predicted == {"ordinary": 3, "parallel": 4, "auto": None}


@pytest.mark.parametrize("earlier", [{}, {"big": "parallel"}])
@pytest.mark.parametrize(
    ("event", "exit_code"), [(None, 0), (refuse, 1), (press_ctrl_c, 130), (terminate, 130)]
)
def test_the_earlier_policy_returns_and_finished_cells_are_kept(
    server, sweep, earlier, event, exit_code
):
    server.overrides["policies"] = earlier
    if event:
        after(server, 5, event)
    report = sweep("--policy", "auto", "--limit", 1, "--temperature", "0,1", exit_code=exit_code)
    assert server.overrides["policies"] == earlier
    assert len(report["cells"]) == (1 if event else 2)


def test_a_policy_that_cannot_be_restored_is_reported_with_the_first_failure(server):
    async def lock_out():
        server.admin_key = "changed"
        return await refuse()

    after(server, 1, lock_out)
    error = invoke("--policy", "auto").stderr
    assert "replica died; then the policy was not restored" in error
    assert "spectre policy big configured" in error


def test_switching_takes_the_admin_key_which_the_peer_never_sees(server, monkeypatch):
    server.admin_key = "root"
    monkeypatch.delenv("SPECTRE_ADMIN_KEY", raising=False)
    assert "from SPECTRE_ADMIN_KEY" in invoke("--policy", "auto").stderr
    assert server.chats == []
    monkeypatch.setenv("SPECTRE_ADMIN_KEY", "root")
    assert invoke("--policy", "auto", "--limit", 1, "--peer-url", "127.0.0.1:8080").exit_code == 0
    assert server.keys[8080] is None


def test_a_paused_fleet_is_refused(server):
    server.overrides["paused"] = True
    assert "spectre resume" in invoke("--policy", "auto").stderr
    assert server.changes == []


def test_a_changed_text_in_any_policy_fails_the_sweep(server):
    server.texts["parallel"] = "other"
    result = invoke("--policy", "ordinary,parallel", "--limit", 1)
    assert result.exit_code == 1
    assert "parallel 'ther'" in result.stderr


def test_bounded_waves_take_the_categories_in_turn(sweep, tmp_path):
    path = dataset(tmp_path / "sorted.jsonl", *"aaaabbc")
    cells = sweep("--dataset", path, "--waves", 2, "--concurrency", "1,2")["cells"]
    assert [
        ["".join(row["category"] for row in wave["requests"]) for wave in cell["arms"]["plain"]]
        for cell in cells
    ] == [["a", "b"], ["ab", "ca"]]


def test_copied_tokens_lengthen_a_round_and_have_their_own_share(server, sweep):
    server.copies = {"copied": 20, "copied_accepted": 12}
    summary = sweep("--limit", 1)["figures"][0]["arms"]["speculative"]
    assert (summary["accepted_length"], summary["copied_share"]) == (9, 0.75)
