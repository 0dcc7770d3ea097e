import asyncio
import json
import re
import signal
import time
from pathlib import Path
from xml.etree import ElementTree

import httpx2
import pytest
from msgspec import structs

from spectre_ray.tools.bench import command
from spectre_ray.tools.traffic import driver
from spectre_ray.tools.traffic.figures import encode_run
from spectre_ray.tools.traffic.record import FleetState, ReplicaCounts, load_run
from tests.tools.bench.mock_server import fleet_status, invoke, model_status
from tests.tools.traffic.runs import three_ways

BRIEF = "--rate", 400, "--duration", 0.05


@pytest.fixture
def fleet(server, monkeypatch, tmp_path):
    """The mock server, with two models, polled quickly, and a scratch working directory."""
    monkeypatch.setattr(driver, "POLL_S", 0.002)
    monkeypatch.chdir(tmp_path)
    return server


def replay(rows, *args):
    Path("trace.csv").write_text("\n".join(["time_s,model,input_tokens,output_tokens", *rows]))
    result = invoke("--trace", "trace.csv", "--json", "out.json", "--force", *args)
    return result, load_run(Path("out.json"))


def row(output, name):
    (line,) = [line.strip() for line in output.splitlines() if line.strip().startswith(f"{name}  ")]
    return re.split(r"\s{2,}", line)[1:]


def save_three(**settings):
    for run in three_ways(**settings):
        Path(f"{run.settings.label}.json").write_bytes(encode_run(run))
    return "--from", "lending.json", "--against", "plain.json", "--against", "dedicated.json"


def test_a_replay_sends_the_trace_and_records_what_came_back(fleet):
    args = "--length-scale", 0.5, "--max-tokens", 20, "--price", "big=1/2", "--price", 10
    result, run = replay(["0,big,400,30", "0.01,small,40,90"], *args, "--no-speculation")
    assert result.exit_code == 0
    bodies = [body for _, body in fleet.chats]
    sent = [(b["model"], b["max_tokens"], b["ignore_eos"], b["speculation"]) for b in bodies]
    assert sent == [("big", 15, True, False), ("small", 20, True, False)]
    assert [len(b["messages"][0]["content"]) for b in bodies] == pytest.approx([800, 80], abs=20)
    got = [(r.at_s, r.outcome, r.prompt_tokens, r.answer_tokens) for r in run.requests]
    assert got == [(0, "ok", 9, 7), (0.01, "ok", 9, 7)]
    assert run.snapshots[0].models == {
        "big": ReplicaCounts(running=1),
        "small": ReplicaCounts(running=1),
    }
    report = json.loads(Path("out.json").read_text())
    assert report["economics"]["revenue"] == pytest.approx((9 + 7 * 2 + 7 * 10) / 1e6)
    assert report["figures"]["replica_seconds"] == pytest.approx(2 * run.elapsed_s)
    assert invoke("--from", "out.json").stdout == result.stdout


def test_a_seed_repeats_the_requests_but_not_their_cache(fleet):
    runs, salts = [], []
    for seed in (1, 1, 2):
        fleet.chats.clear()
        invoke(*BRIEF, "--seed", seed)
        runs.append([body for _, body in fleet.chats])
        salts += [body.pop("cache_salt") for body in runs[-1]]
    assert runs[0] == runs[1] != runs[2]
    assert {body["model"] for body in runs[0]} == {"big", "small"}
    assert len(set(salts)) == len(salts)


def test_an_arrival_waits_for_no_earlier_answer_and_the_limit_sheds_the_rest(fleet):
    answer, barrier = fleet.answer, asyncio.Barrier(3)

    async def answer_in_threes(arm):
        await barrier.wait()
        await asyncio.sleep(0)  # the fourth arrives meanwhile
        return await answer(arm)

    fleet.answer = answer_in_threes
    lenient = "--target-first-token", 99, "--target-per-token", 99, "--timeout", 20
    result, run = replay(["0,big,9,9"] * 4, "--max-in-flight", 3, *lenient)
    assert row(result.stdout, "Held the target") == ["unknown"]
    assert sorted(request.outcome for request in run.requests) == ["ok"] * 3 + ["unsent"]
    assert "raise --max-in-flight" in result.stdout


def test_latency_counts_from_the_scheduled_arrival(fleet):
    answer = fleet.answer

    def stall_the_client(arm):
        time.sleep(0.15 if len(fleet.chats) == 1 else 0)
        return answer(arm)

    fleet.answer = stall_the_client
    result, run = replay(["0,big,9,9", "0.01,big,9,9"])
    assert run.requests[1].first_token_s >= run.requests[1].late_s >= 0.14
    assert "sent requests late" in result.stdout


def test_failures_are_outcomes_and_the_run_goes_on(fleet):
    answer = fleet.answer

    async def fail_four_ways(arm):
        match fleet.chats[-1][1]["max_tokens"]:
            case 1:
                return httpx2.Response(429, json={"error": {"message": "queue full"}})
            case 2:
                return httpx2.Response(500)
            case 3:
                raise httpx2.ConnectError("refused")
            case 4:
                await asyncio.Event().wait()
        return await answer(arm)

    fleet.answer = fail_four_ways
    result, run = replay([f"0.00{n},big,9,{n}" for n in range(1, 6)], "--timeout", 0.5)
    assert [r.outcome for r in run.requests] == ["refused", "error", "error", "timeout", "ok"]
    assert result.exit_code == 0
    assert "answered 429: queue full" in result.stdout
    assert replay(["0,big,9,1"])[0].exit_code == 1


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_stopped_run_keeps_what_it_has(fleet, stop):
    answer = fleet.answer

    async def stop_at_the_second(arm):
        if len(fleet.chats) == 2:
            await asyncio.sleep(0.05)
            signal.raise_signal(stop)
            await asyncio.Event().wait()
        return await answer(arm)

    fleet.answer = stop_at_the_second
    result, run = replay(["0,big,9,9", "0.01,big,9,9", "300,big,9,9"])
    assert (result.exit_code, run.cut) == (130, True)
    assert [request.outcome for request in run.requests] == ["ok", "cut"]
    assert run.duration_s <= run.elapsed_s < 300
    assert row(result.stdout, "Held the target") == ["unknown"]


def test_only_changes_of_the_fleet_are_kept_and_a_failed_poll_is_a_gap(fleet):
    counts, answer, polled = iter([1, 1, 503, "<html>", 2, 2]), fleet.answer, asyncio.Event()

    def status():
        if (running := next(counts, "last")) == "last":
            polled.set()
            running = 2
        if running == "<html>":
            return httpx2.Response(200, text=running)
        body = fleet_status(models=[model_status("big", running=running)])
        return httpx2.Response(503 if running == 503 else 200, json=body)

    async def answer_after_the_polls(arm):
        await polled.wait()
        return await answer(arm)

    fleet.status, fleet.answer = status, answer_after_the_polls
    result, run = replay(["0,big,9,9"], "--cooldown", 0.1)
    assert [s.models and s.models["big"].running for s in run.snapshots] == [1, None, 2]
    assert run.elapsed_s >= 0.1
    assert "/fleet/status failed for" in result.stdout
    assert "0 of 1 done" in result.stderr


def test_a_server_without_a_status_still_gets_goodput_and_a_plot(fleet):
    fleet.replica = None
    result, run = replay(
        ["0,big,9,9"], "--target-first-token", 99, "--target-per-token", 99, "--plots", "."
    )
    assert (run.snapshots, row(result.stdout, "Good")) == ([], ["100.0%"])
    assert row(result.stdout, "Replica-seconds") == ["-"]
    assert "Replicas" not in Path("traffic.svg").read_text()


def test_three_runs_stand_side_by_side(fleet):
    output = invoke(*save_three()).stdout
    assert row(output, "Held the target") == ["no", "yes", "yes"]
    assert row(output, "Goodput, tokens/s") == ["12.5", "25.0 (2.00×)", "25.0 (2.00×)"]
    assert row(output, "GPU-hours") == ["0.117", "0.144 (1.24×)", "0.139 (1.19×)"]
    assert row(output, "Revenue per GPU per 1,000 s") == [
        "0.0238",
        "0.0192 (0.81×)",
        "0.0200 (0.84×)",
    ]
    assert "other requests" not in output
    assert "simulated" not in output


def test_saved_runs_can_be_judged_by_another_target_and_price(fleet):
    output = invoke(*save_three(), "--target-per-token", 0.3, "--price", "big=0").stdout
    assert row(output, "Held the target") == ["yes"] * 3
    assert row(output, "Revenue")[0] == "0.00100"


def test_runs_of_different_requests_get_no_multiples(fleet):
    args, plain = save_three(), three_ways()[0]
    Path("plain.json").write_bytes(encode_run(structs.replace(plain, requests=plain.requests[1:])))
    output = invoke(*args).stdout
    assert "lending got other requests than plain" in output
    assert row(output, "GPU-hours") == ["0.117", "0.144", "0.139"]


def test_gpus_are_no_multiple_of_cpus(fleet):
    args, plain = save_three(), three_ways()[0]
    on_cpus = structs.replace(plain, snapshots=[FleetState(0, {"big": ReplicaCounts(running=1)})])
    Path("plain.json").write_bytes(encode_run(on_cpus))
    output = invoke(*args).stdout
    assert row(output, "Device-hours") == ["0.0278", "0.144", "0.139"]
    assert row(output, "Goodput, tokens/s")[1] == "25.0 (2.00×)"


@pytest.mark.parametrize(
    ("options", "sent", "duration_s"), [([], 3, 0.04), ([0.03], 2, 0.03), ([9], 3, 0.04)]
)
def test_a_trace_is_sent_whole_or_for_a_duration_that_ends_with_it(
    fleet, options, sent, duration_s
):
    rows = ["0,big,9,9", "0.02,big,9,9", "0.04,big,9,9"]
    _, run = replay(rows, *(f"--duration={seconds}" for seconds in options))
    assert (len(run.requests), run.duration_s) == (sent, duration_s)


@pytest.mark.parametrize(
    ("option", "value", "name"),
    [("--json", "out", "out"), ("--markdown", "out", "out"), ("--plots", ".", "traffic.svg")],
)
def test_traffic_replaces_a_file_only_with_force(fleet, monkeypatch, option, value, name):
    monkeypatch.setattr(command, "draw_traffic", lambda runs: b"drawn")
    Path(name).write_text("measured")
    assert "add --force" in invoke(*BRIEF, option, value).stderr
    assert (fleet.chats, Path(name).read_text()) == ([], "measured")
    assert invoke(*BRIEF, option, value, "--force").exit_code == 0
    assert Path(name).read_text() != "measured"


def test_a_simulated_run_is_labelled_everywhere_and_names_stay_text(fleet):
    args = *save_three(simulated=True), "--label", "_$a$|<b>\x1b"
    invoke(*args, "--markdown", "out.md", "--plots", "plots")
    text = Path("out.md").read_text()
    assert ["(simulated)" in title for title in re.findall("### .*", text)] == [True] * 5
    assert r"\_\$a\$\|\<b\>\\x1b" in text
    drawn = {text.strip() for text in ElementTree.parse("plots/traffic.svg").getroot().itertext()}
    assert {"Fleet traffic (simulated)", r"_$a$|<b>\x1b (simulated)", "big", "Pairings"} <= drawn


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("--duration 5", "is a sweep, so --duration has no effect"),
        ("--rate 1 --concurrency 2", "--concurrency has no effect"),
        ("--rate 1 --time-scale 2", "--time-scale has no effect"),
        ("--trace t.csv --burst 1:1:1", "--burst has no effect"),
        ("--from plain.json --rate 1", "--rate has no effect"),
        ("--rate 1 --models big --zipf 2", "--zipf has no effect"),
        ("--rate 1 --ramp 1,2", "drop one"),
        ("--rate nan", "--rate is nan"),
        ("--ramp 4", "two rates or more"),
        ("--rate 1 --burst 1:2", "START:SECONDS:RATE"),
        ("--rate 1 --burst 60:1:1", "raise --duration"),
        ("--rate 1 --target-share 90", "--target-share is 90"),
        ("--rate 1 --temperature 0,1", "one --temperature"),
        ("--rate 1 --price big=1,5", "--price is 'big=1,5'"),
        ("--rate 1 --price bog=1", "--price names 'bog'"),
        ("--rate 1 --models big,bog", "names 'bog', but the fleet has big, small"),
        ("--rate 1 --prompt-tokens 2000000", "a prompt has 2,000,000 tokens"),
        ("--trace t.csv", "the trace names 'gpt'"),
        ("--trace t.csv --json t.csv", "would overwrite"),
        ("--rate 1 --against plain.json --json plain.json", "would overwrite"),
        ("--rate 1 --against sweep.json", "holds a sweep"),
        ("--from missing.json --against plain.json", "cannot read missing.json"),
        ("--from newer.json", "has format 2"),
    ],
)
def test_bad_options_fail_before_any_model_is_touched(fleet, args, message):
    save_three()
    Path("t.csv").write_text("t,model,isl,osl\n0,gpt,1,1")
    Path("sweep.json").write_text('{"format_version": 2}')
    Path("newer.json").write_text('{"format_version": 2, "kind": "traffic"}')
    result = invoke(*args.split())
    assert (result.exit_code, fleet.chats) == (1, [])
    assert message in result.stderr
