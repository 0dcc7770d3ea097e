"""Keeps the manual in step with the code."""

import re
import shlex
from pathlib import Path

import pytest
import typer
import yaml

from spectre_ray.cli import app
from spectre_ray.config import schema as config
from spectre_ray.deployments import metrics
from spectre_ray.tools.study import schema as study

ROOT = Path(__file__).parents[1]
MANUAL = sorted((ROOT / "docs").glob("*.md"))
PAGES = [*sorted(ROOT.glob("*.md")), *MANUAL]


def mentions(pattern):
    """Every match in every page, with the page's path. Finding none would prove nothing."""
    found = [
        (str(page.relative_to(ROOT)), match)
        for page in PAGES
        for match in re.findall(pattern, page.read_text().replace("\\\n", ""))
    ]
    assert found
    return found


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


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
            slugs = [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
            assert anchor in slugs, f"{path}#{anchor}"


@pytest.mark.parametrize("contents", ["README.md", "docs/README.md"])
def test_a_table_of_contents_leads_to_every_page(contents):
    table = "".join(re.findall(r"(?m)^\|.*", (ROOT / contents).read_text()))
    linked = set(re.findall(r"([\w-]+\.md)[)#]", table))
    assert {page.name for page in MANUAL} - linked - {"README.md"} == set()


def test_every_file_that_a_page_names_exists():
    sources = mentions(r"`(\w+/[\w/]+\.py)`")
    examples = mentions(r"\b((?:serve_configs|scenarios|studies|benchmarks)/[\w.-]+\.yaml)")
    scripts = [(page, f"benchmarks/{name}.py") for page, name in mentions(r"-m benchmarks\.(\w+)")]
    missing = {
        (page, path)
        for page, path in sources + examples + scripts
        if not ((ROOT / path).exists() or (ROOT / "spectre_ray" / path).exists())
    }
    assert missing == {("docs/study.md", "studies/mine.yaml")}  # which its reader writes


def test_every_command_to_paste_parses():
    commands = typer.main.get_command(app).commands
    for page, line in mentions(r"(?m)^(?:\$ )?(?:\.venv/bin/)?spectre ([^>\n]*)"):
        name, *arguments = shlex.split(line, comments=True)
        try:
            commands[name].make_context(name, arguments)
        except Exception as error:
            pytest.fail(f"{page}: spectre {line}: {error!r}")


def test_every_whole_config_to_paste_is_valid():
    for _, block in mentions(r"```yaml\n(http_options:[^`]*)```"):
        (application,) = yaml.safe_load(block)["applications"]
        assert config.FleetConfig.parse(application["args"]).models
