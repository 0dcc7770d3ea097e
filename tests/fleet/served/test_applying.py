"""`spectre apply` on a fleet that is in use."""

import shutil

import pytest
from tokenizers import Tokenizer, models

from tests.fleet.served import DRAFTER, MODELS, TARGET
from tests.support.checkpoints import write_tokenizer
from tests.support.real_fleet import emulated, eventually

pytestmark = pytest.mark.fleet


def engines(fleet):
    return {replica["id"]: replica["pid"] for replica in fleet.status()["replicas"]}


def applied(fleet, models):
    done = fleet.apply(models)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_model_is_added_updated_and_removed_with_no_failed_request(fleet, weightless):
    def served():
        return {card["id"]: card for card in fleet.http.get("/v1/models").json()["data"]}

    before, gateway = engines(fleet), fleet.processes(":gateway")
    guest = emulated("guest", weightless, 40, speculation={"drafters": []})
    unpaired = [
        model | {"speculation": {"drafters": []}} if model["name"] == TARGET else model
        for model in fleet.models
    ]
    with fleet.load(TARGET, 1, stream=True, max_tokens=200):
        said = applied(fleet, [*unpaired, guest])
        assert f"~ model {TARGET} changes in place\n" in said
        assert "speculation.policy: hybrid -> auto\n" in said
        assert "+ model guest starts\n" in said
        eventually(lambda: fleet.replica(TARGET)["policy"] == "auto" and not fleet.drafters(TARGET))

        first = fleet.replica("guest")["id"]
        with fleet.load("guest", 2, stream=True, max_tokens=40):
            said = applied(fleet, [*fleet.models, guest | {"max_model_len": 1000}])
            eventually(lambda: first not in engines(fleet))
        assert "~ model guest restarts\n    max_model_len: default -> 1000\n" in said
        assert served()["guest"]["max_model_len"] == 1000
        assert fleet.drafters(TARGET) == {DRAFTER}

        events = fleet.events("guest", max_tokens=200)
        next(events)
        assert "- model guest drains and stops\n" in applied(fleet, fleet.models)
        assert list(events)[-1]["usage"]["completion_tokens"] == 200

    assert list(served()) == MODELS
    assert before.items() <= engines(fleet).items()
    assert fleet.processes(":gateway") == gateway


def test_a_replica_that_keeps_failing_starts_once_the_cause_has_passed(fleet, weightless, tmp_path):
    def retries():
        return sum(
            log.read_text().count("will try again") for log in fleet.logs.glob("worker-*.err")
        )

    broken = shutil.copytree(weightless, tmp_path / "broken")
    write_tokenizer(broken, Tokenizer(models.BPE({str(digit): digit for digit in range(10)}, [])))
    (source := tmp_path / "late").symlink_to(broken)

    done = fleet.apply([*fleet.models, emulated("late", source, 1, replicas=3)])
    assert done.returncode == 1
    assert "a replica cannot start: late: its tokenizer has no words" in done.stderr
    eventually(lambda: retries() >= 4)
    (mended := tmp_path / "mended").symlink_to(weightless)
    mended.replace(source)  # all at once, so that no start reads some of each folder

    assert fleet.complete("late")["usage"]["completion_tokens"] == 64
    applied(fleet, fleet.models)
