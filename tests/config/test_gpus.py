"""Which models get a GPU, and what is asked of Ray for them."""

import pytest
from ray.util.accelerators import accelerators

from spectre_ray.config.footprint import GIB
from spectre_ray.config.gpus import accelerator_fault, gpu_shares
from spectre_ray.config.schema import FleetConfig, ModelConfig
from spectre_ray.config.survey import survey
from spectre_ray.config.validation import ConfigError
from spectre_ray.deployments import fleet
from spectre_ray.deployments.followers import Place, ranks_at
from spectre_ray.deployments.replica import Membership
from spectre_ray.engine.setup import Device
from spectre_ray.router.eligibility import cannot_lend
from spectre_ray.router.overrides import Overrides
from spectre_ray.router.reports import Load
from tests.router.profiles import profile


@pytest.mark.parametrize(
    ("gpus", "keys", "shares"),
    [
        (0, [{}, {}, {}], [0, 0, 0]),
        (0, [{"device": "cuda"}, {"num_gpus": 0.5}, {"accelerator_type": "L4"}], [1, 0.5, 1]),
        (4, [{}, {}, {"device": "cpu"}], [1, 1, 0]),
        (2, [{}, {}, {}], [1, 0.58, 0.41]),
        (1, [{}, {}, {}], [0.84, 0.09, 0.06]),
        (1, [{}, {"num_gpus": 0.1}, {"device": "cpu"}], [0.9, 0.1, 0]),
        (9, [{"tensor_parallel": 8}, {}, {}], [1, 0.58, 0.41]),
        (3, [{}, {"replicas": 2}, {"replicas": 3}], [1, 0.33, 0.33]),
    ],
)
def test_the_largest_get_whole_gpus_and_the_rest_share(gpus, keys, shares):
    models = [ModelConfig(name="m", source="./m", **each) for each in keys]

    assert gpu_shares(models, [60 * GIB, 3 * GIB, GIB], gpus) == shares


def surveyed(source, gpus, args=None, **keys):
    models = [{"name": "a", "source": str(source)} | keys]
    return survey(FleetConfig.parse({"models": models} | (args or {})), gpus)[0]


def test_a_gpu_has_its_own_defaults_and_narrower_kv(tiny):
    on_cpu, on_gpu = surveyed(tiny, 0), surveyed(tiny, 1)
    limits = on_gpu.limits(0)

    assert (on_cpu.setup(2).device, on_gpu.setup(2).device) == (Device.CPU, Device.CUDA)
    assert on_gpu.token_bytes == on_cpu.token_bytes // 2
    assert (limits.max_running_requests, limits.max_batch_tokens) == (128, 2048)
    assert limits.free_tokens > 10 * on_cpu.limits(0).free_tokens


def test_a_batch_is_checked_against_the_budget_of_the_device_that_it_gets(tiny):
    assert surveyed(tiny, 1, max_running_requests=200).limits(0).max_running_requests == 200
    with pytest.raises(ConfigError, match=r"models\[0\]: max_batch_tokens \(96\) must be above"):
        surveyed(tiny, 0, max_running_requests=200)


def test_a_neighbours_load_on_a_shared_gpu_does_not_hold_a_drafter_back():
    busy = Load(gpu_utilization=0.95)

    assert cannot_lend(profile("135m"), busy, False, Overrides()) == "is on a busy GPU"
    assert cannot_lend(profile("135m", gpu_share=0.1), busy, False, Overrides()) is None


def test_a_joining_model_takes_a_gpu_only_if_it_asks(tiny):
    assert surveyed(tiny, 8, {"join": "fleet"}).gpu_share == 0
    assert surveyed(tiny, 8, {"join": "fleet"}, device="cuda").gpu_share == 1


def test_integer_kernels_keep_a_model_on_the_cpu_and_are_refused_for_a_gpu(tiny):
    w8, w4, stored = (surveyed(tiny, 4, quantization=each) for each in ("w8a8", "w4a8", "none"))

    assert (w8.gpu_share, w4.gpu_share, stored.gpu_share) == (0, 0, 1)
    assert w8.weight_bytes / stored.weight_bytes == pytest.approx(34 / 64, rel=1e-3)
    assert 18 / 64 < w4.weight_bytes / stored.weight_bytes < 34 / 64  # its tables have 8 bits
    with pytest.raises(ConfigError, match="w4a8 runs only on a CPU"):
        surveyed(tiny, 4, quantization="w4a8", device="cuda")


def test_dtype_and_quantization_set_the_size_of_the_weights(tiny):
    keys = {"quantization": "int8"}, {}, {"dtype": "float32"}
    int8, stored, wide = (surveyed(tiny, 0, **each) for each in keys)

    assert 4 * int8.weight_bytes == 2 * stored.weight_bytes == wide.weight_bytes
    assert (int8.setup(1).quantization == "int8", stored.setup(1).dtype, wide.setup(1).dtype) == (
        True,
        None,
        "float32",
    )


def test_each_rank_has_a_bundle_that_holds_the_replica(tiny):
    model = {"name": "a", "source": str(tiny), "tensor_parallel": 2, "accelerator_type": "H200"}
    config = FleetConfig.parse({"models": [model]})
    options = fleet._model(
        *survey(config), Membership(None, False, (0, 0))
    )._bound_deployment._replica_config

    assert (
        options.placement_group_bundles
        == [{"CPU": 0.01, "GPU": 1, "accelerator_type:H200": 0.001}] * 2
    )
    assert (
        options.ray_actor_options["num_gpus"],
        options.ray_actor_options["accelerator_type"],
    ) == (1, "H200")


def test_a_rank_sees_the_gpus_of_its_own_node():
    places = [
        Place("a", "host-a", "5", 1),
        Place("b", "host-b", "0", 2),
        Place("a", "host-a", "2", 3),
    ]
    ranks = ranks_at(places, 7000)

    assert [(rank.visible_gpus, rank.gpu) for rank in ranks] == [("5,2", 0), ("0", 0), ("5,2", 1)]
    assert {rank.meeting for rank in ranks} == {("host-a", 7000)}


@pytest.mark.parametrize(
    ("gpus", "shared"),
    [(("0", "0"), True), (("0", "1"), False), (("0", None), False), ((None, None), True)],
)
def test_replicas_take_turns_on_one_gpu_or_the_same_cores(gpus, shared):
    target, drafter = (profile("135m", gpu=gpu, core_share=1.0) for gpu in gpus)

    assert target.takes_turns_with(drafter) is shared


def test_every_nvidia_card_that_ray_names_is_known_in_its_own_case():
    names = [name for key, name in vars(accelerators).items() if key.startswith("NVIDIA_")]
    faults = {(accelerator_fault(name, 1, 10_000) or "unknown")[:9] for name in names}

    assert faults == {"each rank", "use a GPU"}
