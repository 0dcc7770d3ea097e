import pytest

from tests.support.memory_fleet import make_engine, plain


@pytest.fixture(scope="session")
def expected(tiny):
    """Gives a request's answer from `tiny` under plain decoding."""
    engine, answers = make_engine(tiny, max_model_len=512), {}

    def expected(request):
        if (key := repr(request)) not in answers:
            answers[key] = plain(engine, request)
        return answers[key]

    return expected
