import os

import openai
import pytest

from tests.fleet.served import (
    BATCH,
    DRAFTER,
    HEAD,
    LARGE,
    LENDING,
    OURS,
    SEARCH,
    SMALL,
    STOCK,
    TARGET,
)
from tests.support.real_fleet import HYBRID, Served, emulated, eventually

QUICK = {"up_delay_s": 1, "down_delay_s": 4}


@pytest.fixture(scope="package")
def keys_file(tmp_path_factory):
    keys = f"[{{name: search, secrets: [{SEARCH}]}}, {{name: batch, secrets: [{BATCH}]}}, "
    keys += f"{{name: vllm, secrets: [{LENDING}], borrow_for: guest}}]"
    (path := tmp_path_factory.mktemp("keys") / "keys.yaml").write_text(f"keys: {keys}\nversion: 1")
    return path


@pytest.fixture(scope="package")
def fleet(tmp_path_factory, steady, weightless, keys_file):
    def target(name, pass_ms, drafters, **keys):
        speculation = HYBRID | {"drafters": drafters}
        return emulated(name, weightless, pass_ms, speculation=speculation, **keys)

    asleep = QUICK | {"min": 0, "max": 1}
    growing = QUICK | {"max": 2, "target_requests": 2, "up_delay_s": 10}
    models = [
        {
            "name": LARGE,
            "source": steady["target"],
            "threads": 1,
            "speculation": HYBRID,
            "adapters": [],
        },
        {"name": SMALL, "source": steady["drafter"], "threads": 1},
        target(TARGET, 10, [DRAFTER], max_running_requests=4, max_queued_requests=1),
        emulated(DRAFTER, weightless, 1, max_running_requests=32, drafting={"max_own_requests": 3}),
        target(HEAD, 60, [OURS, STOCK], replicas=growing),  # slow, so its load takes little CPU
        emulated(OURS, weightless, 1, replicas=asleep, emulate={"gpu": "L4", "acceptance": 0.9}),
        emulated(STOCK, weightless, 1, replicas=asleep | {"policy": "stock"}),
    ]
    args = {"models": models, "api_keys_env": "USERS", "admin_keys_env": "ADMINS"}
    args["keys_file"] = str(keys_file)
    args["gpu_prices"] = {"L4": 0.01, "*": 1}
    env = os.environ | {"USERS": "first-key,second-key", "ADMINS": "admin-key"}
    env |= {"RAY_metrics_report_interval_ms": "1000", "CUDA_VISIBLE_DEVICES": ""}
    with Served(tmp_path_factory.mktemp("served"), args, env=env, api_key="admin-key") as fleet:
        fleet.wait_until_listening()
        yield fleet


@pytest.fixture(autouse=True)
def _at_rest(fleet):
    eventually(lambda: fleet.is_idle() and fleet.drafters(None) >= {SMALL, DRAFTER})


@pytest.fixture
def client(fleet):
    with openai.OpenAI(base_url=f"{fleet.url}/v1", api_key="first-key", max_retries=0) as client:
        yield client
