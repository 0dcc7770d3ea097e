import numpy as np
import pytest

from spectre_ray.controller.controller import Controller
from spectre_ray.controller.policy import Policy
from spectre_ray.controller.rounds import Drafting, RoundPlan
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


@pytest.fixture
def eager_auto(monkeypatch):
    """Has `auto` wait for two draft tokens and verify every copy, whether or not that pays."""
    thrifty_plan = Controller.plan

    def plan(self, state):
        if self.policy is not Policy.AUTO:
            return thrifty_plan(self, state)
        drafting = dict.fromkeys(self.estimates.drafters, Drafting(wait=2))
        return RoundPlan(drafting, np.zeros(state.draft_budget), copies=True)

    monkeypatch.setattr(Controller, "plan", plan)
