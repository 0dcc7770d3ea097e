import gc
import os

import pytest
import torch
from hypothesis import settings

from spectre_ray.deployments.local_ray import local_ray_environment
from tests.support.checkpoints import HERMES_TEMPLATE, write_checkpoint

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")
gc.set_threshold(20_000)
torch.set_num_threads(1)  # its threads wait for one another, which is very slow on a busy machine
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


def pytest_configure(config):
    """Before any test module imports Ray, so that no cluster contacts another machine."""
    environment = local_ray_environment()
    environment.__enter__()
    config.add_cleanup(lambda: environment.__exit__(None, None, None))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """One worker runs the Ray clusters, one after another and first, as they take longest."""
    for item in items:
        if item.get_closest_marker("fleet"):
            item.add_marker(pytest.mark.xdist_group("fleet"))


def pytest_collection_finish(session):
    """Or every full collection would walk all of torch, transformers and Ray."""
    gc.freeze()
    session.config.add_cleanup(gc.unfreeze)


@pytest.fixture(scope="module", autouse=True)
def _fleets_stay_on_the_cpu(request):
    with pytest.MonkeyPatch.context() as patch:
        if request.node.get_closest_marker("fleet"):
            patch.setenv("CUDA_VISIBLE_DEVICES", "")
        yield


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The usual target. As its own drafter it is the twin, whose every draft is accepted."""
    return write_checkpoint(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def fair(tmp_path_factory):
    """A drafter that is right about `tiny` more often than not."""
    return write_checkpoint(tmp_path_factory.mktemp("fair"), noise=0.04)


@pytest.fixture(scope="session")
def poor(tmp_path_factory):
    """A drafter that is nearly always wrong."""
    return write_checkpoint(tmp_path_factory.mktemp("poor"), seed=1, num_hidden_layers=1)


@pytest.fixture(scope="session")
def weightless(tmp_path_factory):
    """A source for emulated models, whose words are single letters."""
    folder = write_checkpoint(tmp_path_factory.mktemp("weightless"), max_position_embeddings=4096)
    (folder / "model.safetensors").unlink()
    return folder


@pytest.fixture(scope="session")
def steady(tmp_path_factory):
    """A target slow enough to interrupt, and a drafter that is its weights rounded to bf16."""
    folder = tmp_path_factory.mktemp("steady")
    shape = {"hidden_size": 256, "intermediate_size": 2048, "max_position_embeddings": 4096}
    target = write_checkpoint(
        folder / "target",
        dtype=torch.float32,
        template=HERMES_TEMPLATE,
        architectures=["LlamaForCausalLM"],  # for vLLM
        **shape,
    )
    return {"target": str(target), "drafter": str(write_checkpoint(folder / "drafter", **shape))}
