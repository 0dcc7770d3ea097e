"""The emulated device, through the real service."""

import json

import psutil
import pytest

from tests.fleet.served import DRAFTER, HEAD, LARGE, MODELS, SMALL, TARGET
from tests.support.real_fleet import eventually, model_of

pytestmark = pytest.mark.fleet


@pytest.mark.parametrize("policy", ["auto", "ordinary", "parallel", "hybrid"])
def test_drafts_are_accepted_and_leave_the_seeded_text_unchanged(fleet, policy):
    fleet.change("policy", model=TARGET, policy=policy)
    eventually(lambda: fleet.replica(TARGET)["policy"] == policy)
    ask = {"temperature": 0.8, "seed": 7}
    expected = fleet.text(TARGET, speculation=False, **ask)

    def accepted():
        answer = fleet.complete(TARGET, **ask)
        assert answer["choices"][0]["text"] == expected
        return answer["speculation"]["accepted"]

    eventually(accepted)
    assert fleet.text(TARGET, **ask | {"seed": 8}) != expected
    fleet.change("policy", model=TARGET, policy=None)
    eventually(lambda: fleet.replica(TARGET)["policy"] == "hybrid")


@pytest.mark.parametrize(("model", "label"), [(TARGET, True), (LARGE, None)])
def test_every_body_and_chunk_says_if_it_is_emulated(fleet, model, label):
    assert fleet.complete(model).get("emulated") is label
    assert {event.get("emulated") for event in fleet.events(model)} == {label}


def test_the_cards_and_the_status_say_what_is_emulated(fleet):
    cards, status = fleet.http.get("/v1/models").json()["data"], fleet.status()

    assert {card["id"] for card in cards if card.get("emulated")} == {*MODELS} - {LARGE, SMALL}
    devices = {replica["model"]: replica["device"] for replica in status["replicas"]}
    assert [devices[name] for name in (LARGE, TARGET, DRAFTER)] == ["cpu", "emulated", "emulated"]
    labels = {model_of(each["drafter"]): each["emulated"] for each in status["pairings"]}
    assert (labels[SMALL], labels[DRAFTER]) == (False, True)
    assert f"{HEAD} is emulated" in fleet.output


def test_its_processes_load_neither_torch_nor_numba(fleet):
    def heavy_libraries(model):
        engine = psutil.Process(fleet.replica(model)["pid"])
        paths = "".join(each.path for p in (engine, engine.parent()) for each in p.memory_maps())
        return {name for name in ("libtorch", "llvmlite") if name in paths}

    assert heavy_libraries(LARGE) == {"libtorch", "llvmlite"}
    assert heavy_libraries(TARGET) == heavy_libraries(DRAFTER) == set()


def test_a_stop_string_ends_an_answer_whose_tokens_are_held_back(fleet):
    text = fleet.text(TARGET)
    answer = fleet.complete(TARGET, stop=text[30:36], max_tokens=4000)

    assert answer["choices"][0]["text"] == text[:30]
    assert answer["usage"]["completion_tokens"] == 36


def test_the_benchmark_runs_against_it_and_labels_its_report(fleet, tmp_path):
    flags = "--model", TARGET, "--limit", "2", "--max-tokens", "64", "--policy", "hybrid"
    table = fleet.spectre(
        "bench", *flags, "--api-key-env", "SPECTRE_ADMIN_KEY", "--json", tmp_path / "run.json"
    )

    for expected in ("identical", "equation", "emulated"):
        assert expected in table
    saved = json.loads((tmp_path / "run.json").read_text())
    assert (saved["format_version"], saved["cells"][0]["emulated"]) == (2, True)
