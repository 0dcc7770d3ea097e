from pathlib import Path

import pytest
import yaml

from spectre_ray.deployments.serve_file import ServeFile
from spectre_ray.tools.study.schema import ArmConfig, Study
from spectre_ray.tools.study.variants import variants_of

ROOT = Path(__file__).parents[3]
STUDIES = [
    path
    for path in sorted([*ROOT.glob("studies/*.yaml"), *ROOT.glob("deploy/**/study.yaml")])
    if "traffic" in yaml.safe_load(path.read_text())
]


@pytest.mark.parametrize("path", STUDIES, ids=lambda path: path.name)
def test_each_arm_of_a_shipped_study_is_another_valid_fleet(path):
    study = Study.read(path)
    variants = variants_of(ServeFile.read(path.parent / study.fleet), study.arms)
    assert len({each.fleet.model_dump_json() for each in variants}) == len(variants) > 1


def test_a_change_reaches_no_model_that_shares_an_anchor_and_a_later_pattern_wins():
    changes = {"tail-*": {"replicas.down_delay_s": 1}, "tail-2": {"replicas.down_delay_s": 2}}
    sweep = {"head-1": {"speculation.policy": [False, "auto"], "speculation.gamma": [3, 4]}}
    file = ServeFile.read(ROOT / "studies/small-fleet.yaml")
    variants = variants_of(file, [ArmConfig(name="a", set=changes, sweep=sweep)])
    assert [model.replicas.down_delay_s for model in variants[0].fleet.models] == [60, 1, 2]
    assert [each.setting for each in variants[:2]] == ["policy=off, gamma=3", "policy=off, gamma=4"]
    assert len(variants) == 4


def test_a_nested_key_changes_no_more_than_a_dotted_one():
    file = ServeFile.read(ROOT / "studies/small-fleet.yaml")
    ways = {"nested": {"replicas": {"max": 5}}, "dotted": {"replicas.max": 5}}
    arms = [ArmConfig(name=name, set={"head-1": keys}) for name, keys in ways.items()]
    nested, dotted = variants_of(file, arms)
    assert nested.fleet == dotted.fleet != file.fleets["fleet"]
