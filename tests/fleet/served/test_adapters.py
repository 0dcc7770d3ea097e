"""Adapters and aliases come and go while their model serves."""

import pytest

from tests.fleet.served import LARGE, MODELS
from tests.support.adapters import write_adapter
from tests.support.real_fleet import eventually

pytestmark = pytest.mark.fleet


def test_adapters_are_added_and_removed_with_no_restart(fleet, steady, tmp_path):
    def listed():
        return {card["id"]: card for card in fleet.http.get("/v1/models").json()["data"]}

    source, before = (
        write_adapter(steady["target"], tmp_path, size=0.01),
        fleet.replica(LARGE)["id"],
    )
    adapters = [{"name": f"tuned-{number}", "source": source} for number in range(200)]
    large, *others = fleet.models
    done = fleet.apply([large | {"adapters": adapters, "aliases": ["gpt-4o"]}, *others])
    assert f"~ model {LARGE} changes in place" in done.stdout, done.stderr
    assert len(done.stdout) < 2000
    assert eventually(lambda: listed().get("tuned-199"))["parent"] == LARGE
    assert [name for name, card in listed().items() if card.get("alias_of") == LARGE] == ["gpt-4o"]

    answer, plain = fleet.complete("tuned-7"), fleet.text("tuned-7", speculation=False)
    assert (answer["model"], answer["choices"][0]["text"]) == ("tuned-7", plain)
    assert answer["speculation"]["accepted"] > 0
    assert fleet.text("gpt-4o") == fleet.text(LARGE) != plain

    assert fleet.apply(fleet.models).returncode == 0
    eventually(lambda: list(listed()) == MODELS)
    gone = fleet.http.post("/v1/completions", json={"model": "tuned-7", "prompt": "a"})
    assert gone.status_code == 404
    assert fleet.replica(LARGE)["id"] == before
