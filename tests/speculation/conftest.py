from functools import partial

import pytest

from tests.support.memory_fleet import make_engine, plain


@pytest.fixture(scope="session")
def expected(tiny):
    """Gives a request's answer from `tiny` under plain decoding."""
    return partial(plain, make_engine(tiny, max_model_len=512))
