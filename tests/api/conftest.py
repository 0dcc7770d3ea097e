from functools import cache

import pytest

from tests.support.local_model import LocalModel, write_model
from tests.support.templates import THINKER


@pytest.fixture(scope="session")
def model_with(tmp_path_factory):
    """Makes a new `LocalModel` with a chat template."""

    @cache
    def folder(template):
        return write_model(tmp_path_factory.mktemp("model"), template)

    def model_with(template, *arguments, **options):
        return LocalModel(folder(template), *arguments, **options)

    model_with.folder = folder
    return model_with


@pytest.fixture
def model(model_with):
    return model_with(THINKER)
