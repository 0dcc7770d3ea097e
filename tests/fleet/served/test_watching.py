"""A real fleet as its operator sees it: in Ray's dashboard, on its page, and in Prometheus."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import time
from pathlib import Path

import httpx
import pytest
import yaml
from playwright.sync_api import expect
from prometheus_client.parser import text_string_to_metric_families
from typer.testing import CliRunner

from spectre_ray.cli import app
from tests.fleet.served import DRAFTER, HEAD, LARGE, MODELS, STOCK, TARGET
from tests.support.browser import chromium
from tests.support.real_fleet import eventually, free_port

pytestmark = pytest.mark.fleet

MONITORING = Path(__file__).parents[3] / "deploy" / "monitoring"


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser, fleet):
    """The page, unlocked from the keyboard. A script error or a stray request fails the test."""
    with browser.new_context() as context:
        page, faults = context.new_page(), []
        page.on("pageerror", lambda error: faults.append(error))
        page.on(
            "request",
            lambda r: (
                r.url.startswith((f"{fleet.url}/fleet", f"{fleet.url}/v1")) or faults.append(r.url)
            ),
        )
        page.goto(f"{fleet.url}/fleet")
        for key, message in [("wrong", "needs an API key"), ("first-key", "refused that key")]:
            expect(page.get_by_role("alert")).to_contain_text(message)
            page.keyboard.type(f"{key}\n")
        expect(page.locator("#link")).to_have_text("Live")
        yield page
        assert faults == []


def dashboard(fleet):
    return re.search(r"dashboard: (\S+)", fleet.output)[1]


def token():
    return Path(os.environ["RAY_AUTH_TOKEN_PATH"]).read_text().strip()


def ray_api(fleet, path, **parameters):
    headers = {"Authorization": f"Bearer {token()}"}
    return httpx.get(dashboard(fleet) + path, params=parameters, headers=headers, timeout=30)


def live_actors(fleet, of_class):
    listed = ray_api(fleet, "/api/v0/actors", limit=1000).json()["data"]["result"]["result"]
    return [each for each in listed if of_class in each["class_name"] and each["state"] == "ALIVE"]


def pairing_actors(fleet):
    return [each for each in live_actors(fleet, "Pairing") if each["name"].startswith(DRAFTER)]


def log_of(fleet, actor):
    return ray_api(fleet, "/api/v0/logs/file", actor_id=actor["actor_id"], suffix="err").text


def exporters(fleet):
    session = Path(re.search(r"Logs are in (\S+)/logs", fleet.output)[1])
    return session / "prom_metrics_service_discovery.json"


def scraped(fleet):
    addresses = json.loads(exporters(fleet).read_text())[0]["targets"]
    return "\n".join(httpx.get(f"http://{address}/metrics").text for address in addresses)


def samples(fleet, model):
    """Sums by name, with the values of the labels that tell a metric's series apart."""
    found = {}
    ours = (line for line in scraped(fleet).splitlines() if line.startswith("ray_spectre_"))
    for family in text_string_to_metric_families("\n".join(ours)):
        for name, labels, value, *_ in family.samples:
            if labels.get("model") == model.replace("é", r"\xe9"):
                keys = ("drafter", "mode", "breaker", "outcome", "work")
                key = " ".join([name[12:], *(labels[k] for k in keys if k in labels)])
                found[key] = found.get(key, 0) + value
    return found


def test_the_metrics_count_what_a_request_did(fleet):
    def at_rest():
        """The exporter is behind, so it must first have seen all that came before this test."""
        seen = samples(fleet, TARGET)
        counts = {name: value for name, value in seen.items() if "tokens_total" in name}
        since = first_seen.setdefault(str(sorted(counts.items())), time.monotonic())
        is_still = time.monotonic() > since + 4
        has_last = seen.get("pairings tail closed") and seen["requests_total stop"] > stops
        return is_still and has_last and seen

    first_seen = {}
    stops = samples(fleet, TARGET).get("requests_total stop", 0)
    fleet.complete(TARGET, stop=fleet.text(TARGET, max_tokens=1))
    before, drafter_before = eventually(at_rest), samples(fleet, DRAFTER)
    answer = fleet.complete(TARGET, max_tokens=321)
    expected = {
        "requests_total length": 1,
        "requests_total cancelled": 0,
        "prompt_tokens_total": answer["usage"]["prompt_tokens"],
        "generated_tokens_total": 321,
        "time_to_first_token_seconds_count": 1,
        "inter_token_seconds_count": 320 / 16,
        "pairing_drafted_tokens_total tail": answer["speculation"]["drafted"],
        "pairing_accepted_tokens_total tail": answer["speculation"]["accepted"],
    }

    def rises():
        after = samples(fleet, TARGET)
        return {name: after.get(name, 0) - before.get(name, 0) for name in expected}

    assert answer["speculation"]["accepted"] > 0
    with contextlib.suppress(AssertionError):
        eventually(lambda: rises() == expected, 30)
    assert rises() == expected
    assert "pairing_breaker_trips_total tail" in before
    assert (before["emulated"], samples(fleet, LARGE)["emulated"]) == (1, 0)
    draft, own = "busy_seconds_total draft", "busy_seconds_total own"
    eventually(lambda: samples(fleet, DRAFTER)[draft] > drafter_before[draft])
    assert samples(fleet, DRAFTER)[own] == drafter_before[own]
    for name in ("plain", "target", "drafter"):
        key = f"ledger_{name}_seconds_total tail"
        eventually(lambda key=key: samples(fleet, TARGET)[key] > before[key])


def test_every_metric_that_an_alert_reads_is_exported(fleet):
    def missing():
        """Serve sets its gauge only every ten seconds, and this fleet's exporter soon drops it."""
        text = scraped(fleet)
        wanted[:] = [each for each in wanted if not re.search(f"(?m)^{each}", text)]
        return wanted

    wanted = [
        *set(re.findall(r"ray_\w+", (MONITORING / "alerts.yml").read_text())),
        'ray_serve_deployment_replica_healthy.*deployment="gateway".* 1.0$',
        'ray_serve_num_http_requests_total.*route="/fleet/status",status_code="200"',
        f'ray_spectre_model_state.*model="{STOCK}".*state="asleep".* 1.0$',
        f'ray_spectre_replica_price_per_hour.*model="{DRAFTER}".* 1.0$',
    ]
    with fleet.load(TARGET, 1), contextlib.suppress(AssertionError):
        eventually(lambda: not missing(), 45)
    assert wanted == []


def test_a_pairing_is_a_named_actor_until_its_drafter_is_taken_back(fleet):
    name = f"{fleet.replica(DRAFTER)['id']} drafts for {fleet.replica(TARGET)['id']}"
    (actor,) = eventually(lambda: pairing_actors(fleet))
    assert actor["name"] == name
    fleet.complete(TARGET, max_tokens=300)
    eventually(lambda: re.search(r"mode \w+, r \d\S+, r\* \d\S+, L \d", log_of(fleet, actor)))
    assert re.search("over ipc: (a spare|the best free) drafter", log_of(fleet, actor))

    with fleet.load(DRAFTER, 6, max_tokens=1000):
        eventually(lambda: not pairing_actors(fleet))
        assert "Ended: the drafter is busy with its own users" in log_of(fleet, actor)
        assert fleet.status()["decisions"][0]["reason"] == "the drafter is busy with its own users"
        eventually(lambda: "pairing_accepted_length tail" not in samples(fleet, TARGET), 30)
        assert samples(fleet, TARGET)["pairings tail closed"] == 0
    (drafter,) = live_actors(fleet, "model:tail")
    assert f"No longer drafting for {fleet.replica(TARGET)['id']}" in log_of(fleet, drafter)
    assert [each["name"] for each in eventually(lambda: pairing_actors(fleet))] == [name]


def test_rays_dashboard_shows_the_pairing(fleet, browser):
    (actor,) = eventually(lambda: pairing_actors(fleet))
    with browser.new_context() as context:
        page = context.new_page()
        page.goto(f"{dashboard(fleet)}/#/actors")
        page.get_by_role("dialog").locator("input").fill(token())
        page.keyboard.press("Enter")
        row = page.get_by_role("row").filter(has_text=actor["name"]).filter(has_text="ALIVE")
        expect(row).to_be_visible()


def test_the_page_follows_pairings_and_keeps_the_focus(fleet, page):
    drafter = fleet.replica(DRAFTER)["id"]
    edge = page.get_by_role("button", name=f"{drafter} drafts for {fleet.replica(TARGET)['id']}")
    edge.focus()
    with page.expect_response("**/fleet/status*"):
        pass
    expect(edge).to_be_focused()

    fleet.change("cordon", replica=drafter)
    expect(edge).to_have_count(0)
    expect(page.locator("#decisions li").first).to_contain_text("the drafter is cordoned")
    fleet.change("uncordon", replica=drafter)
    expect(edge).to_be_visible()


def test_the_race_ends_with_equal_texts_and_only_one_has_drafts(page):
    page.locator("#model").select_option(TARGET)
    page.get_by_label("Tokens", exact=True).fill("100")
    page.get_by_label("Prompt").press("Control+Enter")

    expect(page.locator("#verdict")).to_contain_text("The texts are identical")
    on, off = page.locator("#on pre"), page.locator("#off pre")
    assert on.text_content() == off.text_content() != ""
    assert (on.locator("mark.drafter").count() > 0, off.locator("mark").count()) == (True, 0)


def test_a_race_on_a_paused_model_claims_nothing_and_a_paused_drafter_is_marked(fleet, page):
    try:
        fleet.change("pause", model=DRAFTER)
        expect(page.locator(".card.drafter", has_text=DRAFTER)).to_contain_text("paused, still")
        fleet.change("pause", model=TARGET)
        page.locator("#model").select_option(TARGET)
        page.get_by_label("Tokens", exact=True).fill("20")
        page.get_by_role("button", name="Race").click()
        expect(page.locator("#verdict.off")).to_have_text(
            re.compile("^Nothing was drafted[^×]*Speculation is paused[^×]*$")
        )
    finally:
        fleet.change("resume")


def test_a_loss_and_an_open_breaker_look_like_trouble(fleet, page):
    def altered(route):
        status = route.fetch().json()
        first, second = status["pairings"][:2]
        first |= {"breaker": "open", "breaker_cause": "it was late", "through_text": True}
        second |= {"speed_up": 0.5, "idle_s": 0}
        status["pairings"], status["savings"]["day"]["net_s"] = [first, second], -3
        route.fulfill(json=status)

    page.route("**/fleet/status*", altered)
    page.reload()
    expect(page.locator(".edge.tripped")).to_have_text(re.compile("breaker open.*through text"))
    expect(page.locator("#warning")).to_contain_text("The breaker is open: it was late.")
    expect(page.locator("#through-text")).to_be_visible()
    expect(page.locator(".edge.loss")).to_contain_text("0.50×")
    expect(page.locator("#summary .loss")).to_have_count(2)
    page.unroute_all(behavior="ignoreErrors")


def test_the_page_shows_the_ledger_and_leads_to_the_manual_and_rays_dashboard(fleet, page):
    fleet.complete(TARGET)
    expect(page.locator("#ledger tr", has_text=f"{DRAFTER} → {TARGET}")).to_contain_text(" s")
    expect(page.get_by_role("link", name="Ray dashboard")).to_have_attribute(
        "href", dashboard(fleet)
    )
    with page.expect_popup() as opened:
        page.get_by_role("link", name="Docs").click()
    opened.value.get_by_role("link", name="Operations").click()
    expect(opened.value.locator("#what-lending-saves")).to_be_visible()


def test_markup_in_a_name_or_an_answer_stays_text_and_a_difference_is_noticed(page):
    def answer(route):
        ending = "!" if route.request.post_data_json["speculation"] else "?"
        pieces = [
            {"text": TARGET, "source": "drafter"},
            {"text": f"<i>{ending}", "source": "target"},
        ]
        counts = {"drafted": 1, "copied": 0}
        event = json.dumps({"choices": [{"token_sources": pieces}], "speculation": counts})
        route.fulfill(body=f"data: {event}\n\ndata: [DONE]\n\n")

    page.route("**/v1/chat/completions", answer)
    page.get_by_role("button", name="Race").click()

    expect(page.locator("#verdict")).to_have_text(
        f"The texts differ from character {len(TARGET) + 4}."
    )
    expect(page.locator("#on pre")).to_have_text(f"{TARGET}<i>!")
    expect(page.locator(".card.target bdi").filter(has_text="hit()")).to_have_text(TARGET)
    expect(page.locator("#emulated")).to_contain_text(f"{TARGET}, {HEAD}, {DRAFTER}.")
    expect(page.locator("#emulated img, main img, main i")).to_have_count(0)


def test_the_page_says_when_it_is_disconnected_and_recovers(page):
    page.route("**/fleet/status*", lambda route: route.abort())
    expect(page.locator("#link")).to_have_text("Disconnected")
    expect(page.get_by_role("alert")).to_contain_text("What is shown is from")
    page.unroute("**/fleet/status*")
    expect(page.locator("#link")).to_have_text("Live")


def test_the_status_command_shows_the_pairing_with_names_as_text(fleet):
    def status(*flags, key="first-key"):
        arguments = ["status", "--url", fleet.url, *flags]
        return CliRunner().invoke(app, arguments, env={"SPECTRE_API_KEY": key})

    shown = status().stdout
    assert f"{fleet.replica(DRAFTER)['id']} → {fleet.replica(TARGET)['id']}" in shown
    assert f"emulated: {TARGET}" in shown
    assert [model["name"] for model in json.loads(status("--json").stdout)["models"]] == MODELS
    assert "put it in SPECTRE_API_KEY" in status(key="").stderr


@pytest.mark.extended
@pytest.mark.skipif(not shutil.which("prometheus"), reason="needs prometheus on PATH")
def test_every_query_of_the_grafana_dashboard_returns_data(fleet, tmp_path):
    config = yaml.safe_load((MONITORING / "prometheus.yml").read_text())
    config["global"]["scrape_interval"] = "5s"
    config["rule_files"] = [str(MONITORING / name) for name in config["rule_files"]]
    config["scrape_configs"][0]["file_sd_configs"][0]["files"] = [str(exporters(fleet))]
    (tmp_path / "prometheus.yml").write_text(yaml.safe_dump(config))
    panels = json.loads((MONITORING / "grafana.json").read_text())["panels"]
    queries = [target["expr"] for panel in panels for target in panel.get("targets", [])]
    address = f"127.0.0.1:{free_port()}"

    def has_data(query):
        query = query.replace("$model", ".*").replace("$__rate_interval", "1m")
        query = query.replace("$__range", "1h")
        with httpx.Client(transport=httpx.HTTPTransport(retries=8)) as http:
            answer = http.get(f"http://{address}/api/v1/query", params={"query": query})
        series = answer.json()["data"]["result"] if answer.is_success else []
        return any(each["value"][1] != "NaN" for each in series)

    command = ["prometheus", f"--web.listen-address={address}", "--log.level=error"]
    command += ["--config.file=prometheus.yml", "--storage.tsdb.path=data"]  # Debian's differ
    with subprocess.Popen(command, cwd=tmp_path) as prometheus:
        try:
            with fleet.load(TARGET, 1, max_tokens=200):
                for query in queries:
                    eventually(lambda query=query: has_data(query))
            assert len(queries) > 20
            assert not has_data("ray_spectre_misspelt")
        finally:
            prometheus.terminate()


@pytest.mark.extended
@pytest.mark.skipif(not shutil.which("promtool"), reason="needs promtool on PATH")
def test_promtool_accepts_the_config_and_each_alert_fires_when_it_should():
    subprocess.run(["promtool", "check", "config", MONITORING / "prometheus.yml"], check=True)
    subprocess.run(["promtool", "test", "rules", MONITORING / "alerts_test.yml"], check=True)
