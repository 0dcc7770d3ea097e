import asyncio
import json
import socket

import httpx2
import pytest

from tests.tools.bench.mock_server import invoke


def test_a_run_prints_a_table_and_writes_the_report(server, tmp_path):
    server.piece_bytes = 1  # so that every character and line end is split
    result = invoke("--url", "http://127.0.0.1:8000/v1/", "--json", tmp_path / "out.json")
    report = json.loads((tmp_path / "out.json").read_text())
    assert result.exit_code == 0
    assert "identical" in result.stdout
    assert "wave 8 of 8" in result.stderr
    assert (report["format_version"], report["settings"]["model"]) == (2, "big")
    assert report["client"]["processor"]
    (cell,), (figures,) = report["cells"], report["figures"]
    rows = [row for waves in cell["arms"].values() for wave in waves for row in wave["requests"]]
    assert [row["text"] for row in rows] == ["one\u2028two"] * 16
    assert figures["arms"]["speculative"]["accepted_length"] == 3
    assert figures["equations"]["speculative"]["predicted_tokens_per_s"] == 4
    assert figures["notes"] == server.changes == []


def test_arms_are_warmed_up_once_and_then_rotate_from_wave_to_wave(server):
    invoke("--limit", 3, "--peer-url", "127.0.0.1:8080")
    a, b, c = "plain", "speculative", "peer"
    assert server.arms() == [a, b, c, a, b, c, b, c, a, c, a, b]


@pytest.mark.parametrize("options", [["--limit", 2, "--repeats", 2], ["--limit", 3]])
def test_every_wave_has_the_whole_concurrency_in_flight(server, options):
    answer, barrier = server.answer, asyncio.Barrier(4)

    async def answer_in_fours(arm):
        if len(server.chats) > 2:
            await barrier.wait()
        return await answer(arm)

    server.answer = answer_in_fours
    assert invoke(*options, "--concurrency", 4, "--timeout", 5).exit_code == 0
    assert server.arms()[2:] == ["plain"] * 4 + ["speculative"] * 4


def test_requests_share_their_sampling_settings_but_never_a_cache(server):
    invoke("--limit", 2, "--seed", 7, "--temperature", 0.5, "--max-tokens", 9)
    bodies = [body for _, body in server.chats]
    assert len({body["cache_salt"] for body in bodies}) == len(bodies) == 6
    sent = {(b["seed"], b["temperature"], b["max_tokens"], b["cache_prompt"]) for b in bodies}
    assert sent == {(7, 0.5, 9, False)}
    assert all(("speculation" in body) == (arm == "plain") for arm, body in server.chats)


@pytest.mark.parametrize(
    ("verification", "temperature", "exit_code"),
    [("shared_noise", 0.6, 1), ("rejection", 0, 1), ("rejection", 0.6, 0)],
)
def test_changed_text_fails_unless_sampled_by_rejection(
    server, tmp_path, verification, temperature, exit_code
):
    server.texts["speculative"] = "onE"
    server.replica["verification"] = verification
    result = invoke("--limit", 1, "--temperature", temperature, "--json", tmp_path / "out.json")
    assert result.exit_code == exit_code
    assert "prompt 'code' differs at character 2" in result.stdout
    assert (tmp_path / "out.json").exists()


def test_changed_text_on_a_gpu_is_shown_and_is_no_failure(server):
    server.texts["speculative"], server.replica["device"] = "onE", "cuda"
    result = invoke("--limit", 1)
    assert result.exit_code == 0
    assert "prompt 'code' differs at character 2" in result.stdout


@pytest.mark.parametrize("device", ["cpu", "emulated"])
def test_an_emulated_fleets_tables_and_plots_say_so(server, tmp_path, device):
    server.replica["device"] = device
    shown = invoke("--limit", 2, "--concurrency", "2,3", "--plots", tmp_path).stdout
    drawn = (tmp_path / "built-in-t0-concurrency.svg").read_text()
    labels = "figures are emulated" in shown, "(emulated)" in shown, "(emulated)" in drawn
    assert set(labels) == {device == "emulated"}


@pytest.mark.parametrize("key", ["alias_of", "parent"])
def test_an_alias_or_an_adapter_is_judged_by_its_bases_replicas(server, key):
    server.card, server.replica["device"] = {key: "big"}, "emulated"
    assert "figures are emulated" in invoke("--limit", 1, "--model", "other-name").stdout
    refused = invoke("--model", "other-name", "--policy", "hybrid")
    assert (refused.exit_code, server.changes) == (1, [])
    assert "--model big" in refused.stderr


def test_a_peer_may_differ_and_never_sees_the_key(server, monkeypatch):
    monkeypatch.setenv("KEY", "secret")
    result = invoke("--limit", 1, "--peer-url", "127.0.0.1:8080", "--api-key-env", "KEY")
    assert result.exit_code == 0
    assert "peer 'uno'" in result.stdout
    assert server.keys == {8000: "Bearer secret", 8080: None}


def test_the_report_says_what_undermines_its_figures(server):
    server.drafted, server.cached_tokens, server.replica["running"] = 0, 3, 1
    output = invoke("--limit", 1, "--concurrency", 2).stdout
    assert "drafted nothing" in output
    assert "6 prompt tokens in a cache" in output
    assert "never went idle" in output


def test_a_server_without_a_fleet_status_gets_no_equation(server):
    server.replica = None
    result = invoke("--limit", 1)
    assert result.exit_code == 0
    assert "equation" not in result.output


def test_text_from_the_server_cannot_drive_the_terminal(server):
    server.model = "[/red]:smile:\x1b[2J"
    assert "[/red]:smile:\\x1b[2J" in invoke("--limit", 1).stdout


def test_an_ascii_terminal_gets_escapes_instead_of_a_crash(server):
    server.model = "modèle"
    assert "mod\\xe8le" in invoke("--limit", 1, charset="ascii").stdout


def test_a_failed_request_ends_the_run_and_keeps_the_earlier_report(server, tmp_path):
    answer, path = server.answer, tmp_path / "out.json"

    async def refuse_after_warm_up(arm):
        refusal = httpx2.Response(429, json={"error": {"message": "queue full"}})
        return refusal if len(server.chats) > 2 else await answer(arm)

    server.answer = refuse_after_warm_up
    path.write_text("earlier")
    result = invoke("--concurrency", 2, "--json", path, "--force")
    assert result.exit_code == 1
    assert result.stderr.endswith("answered 429: queue full\n")
    assert path.read_text() == "earlier"


def test_a_server_that_does_not_stream_is_named_as_such(server):
    async def whole(arm):
        return httpx2.Response(200, json={"choices": [{"message": {"content": "a"}}]})

    server.answer = whole
    assert "'text/event-stream', got 'application/json'" in invoke().stderr


def test_a_server_that_never_answers_times_out(server):
    server.answer = lambda arm: asyncio.Event().wait()
    assert "raise --timeout" in invoke("--model", "big", "--timeout", 0.01).stderr


def test_an_unreachable_server_is_one_line():
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        result = invoke("--url", f"127.0.0.1:{not_listening.getsockname()[1]}", "--timeout", 30)
    assert result.exit_code == 1
    assert result.stderr.startswith("error: cannot reach http://127.0.0.1:")
    assert result.stderr.count("\n") == 1


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--json", "missing/out.json"], "cannot write"),
        (["--dataset", "data.jsonl", "--json", "data.jsonl"], "would overwrite the dataset"),
        (["--dataset", "missing.jsonl"], "cannot read"),
        (["--api-key-env", "NO_SUCH_VARIABLE"], "give its name"),
        (["--url", "ftp://127.0.0.1"], "use an address like"),
        (["--url", "http://me:secret@127.0.0.1"], "no login"),
        (["--peer-model", "big"], "needs --peer-url"),
        (["--temperature", "inf"], "--temperature is inf"),
        (["--policy", "hybrid,off"], "would drop the model's leases"),
        (["--policy", "plain"], "use any of ordinary, parallel, hybrid, auto"),
        (["--json", "out", "--markdown", "out"], "would overwrite the --json file"),
        (["--plots", "data.jsonl"], "--plots takes a folder"),
        (["--from", "data.jsonl"], "not a file that --json wrote"),
        (["--from", "data.jsonl", "--waves", "2"], "--waves has no effect"),
        (["--timeout", "0"], "--timeout is 0"),
    ],
)
def test_bad_options_fail_before_any_request(server, tmp_path, monkeypatch, args, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data.jsonl").write_text('{"prompt": "a"}')
    result = invoke(*args)
    assert result.exit_code == 1
    assert message in result.stderr
    assert server.keys == {}
