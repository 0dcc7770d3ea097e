"""Keeps the manual in step with the code."""

import re
from pathlib import Path

import pytest

from spectre_ray.config import schema as config
from spectre_ray.deployments import metrics
from spectre_ray.tools.study import schema as study

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def rows(page, heading):
    """The names in the first column of a section's tables, with the second column."""
    section = (
        (ROOT / "docs" / page).read_text().partition(f"\n## {heading}")[2].partition("\n## ")[0]
    )
    cells = re.findall(r"(?m)^\| (`.*?) \|(.*?)\|", section)
    return {
        name: second.strip() for first, second in cells for name in re.findall(r"`(\w+)`", first)
    }


@pytest.mark.parametrize(
    ("heading", "section"),
    [
        ("`args`", config.FleetConfig),
        ("A model", config.ModelConfig),
        ("`emulate`", config.EmulateConfig),
        ("`replicas`", config.ScalingConfig),
        ("`latency_target`", config.LatencyTargetConfig),
        ("`speculation`", config.SpeculationConfig),
        ("`drafting`", config.DraftingConfig),
    ],
)
def test_the_config_reference_has_every_key_and_its_default(heading, section):
    documented = rows("configuration.md", heading)
    assert documented.keys() == section.model_fields.keys()
    for key, field in section.model_fields.items():
        if isinstance(default := field.default, str | int | float):
            spelt = f"{default:g}" if isinstance(default, float) else str(default).lower()
            assert documented[key].strip("`") == spelt, key


@pytest.mark.parametrize(("heading", "section"), [("Keys", study.Study), ("Arms", study.ArmConfig)])
def test_every_key_of_a_study_is_described(heading, section):
    assert rows("study.md", heading).keys() == section.model_fields.keys()


def test_every_metric_is_described():
    histograms = {"time_to_first_token_seconds", "inter_token_seconds"}
    exported = histograms | set(metrics._GAUGES) | {f"{name}_total" for name in metrics._COUNTERS}
    assert {name for name in rows("operations.md", "Metrics") if name.islower()} == exported


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
            slugs = [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
            assert anchor in slugs, f"{path}#{anchor}"
