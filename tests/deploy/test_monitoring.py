import json
from pathlib import Path

import yaml

DEPLOY = Path(__file__).parents[2] / "deploy"


def load(path):
    return yaml.safe_load((DEPLOY / path).read_text())


def test_the_monitoring_overlay_installs_the_same_alerts():
    assert "prometheusrule.yaml" in load("kubernetes/monitoring/kustomization.yaml")["resources"]
    assert load("kubernetes/monitoring/prometheusrule.yaml")["spec"] == load(
        "monitoring/alerts.yml"
    )


def test_every_rate_in_grafana_knows_the_scrape_interval():
    """Grafana's window is then four scrapes. By its default it would be two, and need both."""
    panels = json.loads((DEPLOY / "monitoring/grafana.json").read_text())["panels"]
    rates = [each for p in panels for each in p.get("targets", []) if "rate(" in each["expr"]]
    (endpoint,) = load("kubernetes/monitoring/podmonitor.yaml")["spec"]["podMetricsEndpoints"]
    scrapes = {endpoint["interval"], load("monitoring/prometheus.yml")["global"]["scrape_interval"]}

    assert {each.get("interval") for each in rates} == scrapes
    assert all(each["expr"].count("rate(") == each["expr"].count("[$__rate_") for each in rates)
