"""The fleet page in a browser, on a fleet of its own with many long names, which is restarted."""

import os
import re

import pytest
from playwright.sync_api import expect

from tests.support import real_fleet
from tests.support.browser import chromium
from tests.support.real_fleet import HYBRID, Served, emulated, eventually

pytestmark = [pytest.mark.fleet, pytest.mark.extended]

TEAMS = ["search", "support", "legal", "sales"]
TARGETS = [f"example-org/Assistant-32B-{team}-Instruct-v2" for team in TEAMS]
DRAFTERS = [f"example-org/Assistant-0.6B-{team}-Instruct-v2" for team in TEAMS]

IS_CUT_OR_COVERED = """() => {
  const boxes = [...document.querySelectorAll("#nodes .card, .edge")];
  const overlap = (a, b) =>
    a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom;
  const rects = boxes.map((each) => each.getBoundingClientRect());
  return document.documentElement.scrollWidth > innerWidth
    || boxes.some((each) => each.scrollWidth > each.clientWidth)
    || rects.some((a, i) => rects.slice(0, i).some((b) => overlap(a, b)));
}"""


def race(page, model):
    page.locator("#model").select_option(model)
    page.get_by_role("button", name="Race").click()
    return page.locator("#verdict")


def unlock(page, key):
    expect(page.get_by_label("API key")).to_be_focused()
    page.keyboard.type(f"{key}\n")
    expect(page.locator("#link")).to_have_text("Live")


def test_the_page_tells_many_pairings_apart_and_outlasts_a_restart(
    tmp_path, weightless, monkeypatch
):
    def serve(key, pairs):
        models = []
        for target, drafter in list(zip(TARGETS, DRAFTERS, strict=True))[:pairs]:
            speculation = {"policy": "ordinary", "drafters": [drafter]}
            models.append(emulated(target, weightless, 40, speculation=speculation))
            models.append(emulated(drafter, weightless, 2, speculation=HYBRID | {"drafters": []}))
        models[-1]["emulate"] |= {"acceptance": 0.01, "pass_ms": {1: 10, 2048: 20}}
        args = {"models": models, "api_keys_env": "KEYS", "gpu_prices": {"*": 3}}
        args["pairing_actors"] = False
        return Served(tmp_path, args, env=os.environ | {"KEYS": key}, api_key=key)

    port = real_fleet.free_port()
    monkeypatch.setattr(real_fleet, "free_port", lambda: port)
    with chromium() as browser:
        page, faults = browser.new_page(viewport={"width": 1320, "height": 900}), []
        page.on("pageerror", lambda error: faults.append(error))
        with serve("old-key", len(TEAMS)) as fleet:
            fleet.wait_until_listening()
            eventually(lambda: len(fleet.pairings()) == len(TEAMS))
            page.goto(f"{fleet.url}/fleet")
            unlock(page, "old-key")
            expect(page.locator("#hint")).to_contain_text("run a race")

            expect(race(page, TARGETS[-1])).to_contain_text("The texts are identical")
            expect(
                page.locator("#ledger tr", has_text=DRAFTERS[-1]).locator(".loss")
            ).to_have_count(3)
            expect(page.locator("#hint")).to_be_hidden()
            for width in (360, 1320):
                page.set_viewport_size({"width": width, "height": 900})
                eventually(lambda: not page.evaluate(IS_CUT_OR_COVERED), 10)
            page.get_by_label("Filter by name").fill("legal")
            expect(page.locator("#nodes bdi")).to_have_text([DRAFTERS[2], TARGETS[2]])
            page.get_by_label("Filter by name").fill("")

        lost = re.compile("cannot be reached: it may have stopped")
        expect(page.get_by_role("alert")).to_have_text(lost)
        expect(race(page, TARGETS[0])).to_have_text(lost)

        with serve("new-key", 1) as fleet:
            fleet.wait_until_listening()
            expect(page.get_by_role("alert")).to_have_text("The fleet refused that key.")
            unlock(page, "new-key")
            expect(page.locator("#nodes bdi")).to_have_text([DRAFTERS[0], TARGETS[0]])
            expect(page.locator("#model option")).to_have_count(2)
        assert faults == []
