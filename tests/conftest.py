import pytest
from hypothesis import settings

from tests.support.checkpoints import write_checkpoint

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")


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
