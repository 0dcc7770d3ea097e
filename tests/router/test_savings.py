from types import SimpleNamespace

import pytest

from spectre_ray.router.savings import Savings
from spectre_ray.speculation.ledger import COPYING, Account
from tests.router.profiles import on_gpu

PRICES = {"H100": 3.6, "L4": 0.36}


def report(savings, now, saved_s, spent_s, target="1.7b", source="135m"):
    """A target and its drafter each give their totals."""
    accounts = {source: Account(plain_s=1e6 + saved_s, target_s=1e6)}
    ends = [
        (on_gpu(target), SimpleNamespace(accounts=accounts, lent_s_by_model={})),
        (on_gpu("135m", "L4"), SimpleNamespace(accounts={}, lent_s_by_model={"1.7b": spent_s})),
    ]
    for profile, status in ends:
        savings.add(SimpleNamespace(profile=profile, status=status), now)


@pytest.mark.parametrize(("saved_s", "net_s", "money"), [(100, 60, 0.096), (-10, -50, -0.014)])
def test_the_net_is_the_targets_time_less_the_drafters_each_at_its_price(saved_s, net_s, money):
    savings = Savings(PRICES)
    report(savings, 0, 500, 500)  # from before this router
    report(savings, 200, 500 + saved_s, 540)

    day = savings.view(200)["day"]
    (line,) = day["lines"]
    assert (line["model"], line["drafter"], day["covers_s"]) == ("1.7b", "135m", 200)
    for each in (line, day):
        figures = [each[key] for key in ("saved_s", "drafter_s", "net_s", "net_money")]
        assert figures == pytest.approx([saved_s, 40, net_s, money])


@pytest.mark.parametrize("prices", [{}, {"CPU": 1}, {"H100": 3}])
def test_there_is_no_money_unless_both_ends_were_given_a_price(prices):
    savings = Savings(prices)
    report(savings, 0, 0, 0)
    report(savings, 1, 5, 1)
    assert savings.view(1)["day"]["net_money"] is None


def test_copying_has_no_drafter_to_pay():
    savings = Savings({"H100": 3600})
    report(savings, 0, 0, 0, source=COPYING)
    report(savings, 1, 5, 0, source=COPYING)
    (line,) = savings.view(1)["day"]["lines"]
    assert (line["drafter"], line["net_money"]) == (None, 5)


def test_each_period_forgets_what_is_older_even_while_the_fleet_sleeps():
    savings, end = Savings(PRICES), 2 * 86_400
    for now in range(0, end + 1, 60):
        report(savings, now, now, 0)

    saved = {name: each["saved_s"] for name, each in savings.view(end).items()}
    assert saved == pytest.approx({"hour": 3600, "day": 86_400, "week": end}, rel=0.02)
    later = savings.view(end + 7200)
    assert (later["hour"]["lines"], later["week"]["saved_s"]) == ([], end)


def test_a_replica_that_is_replaced_keeps_its_part():
    savings = Savings(PRICES)
    for now, target in enumerate(["1.7b-a", "1.7b-b"]):
        report(savings, now, 0, 0, target)
        report(savings, now, 7, 0, target)
    assert savings.view(2)["hour"]["saved_s"] == 14
