from rich.console import Console

from spectre_ray.cli.status_tables import Period, status_tables


def replica(id_, **fields):
    usual = {"id": id_, "model": id_[0], "device": "cpu", "policy": "auto"}
    usual |= {"running": 0, "waiting": 0, "kv_blocks": 8, "kv_blocks_used": 0}
    usual |= {"unpaired_reason": None, "withheld_reason": None}
    return usual | {"load": {"busy_share": 0, "lent_share": 0}} | fields


def shown(period=Period.DAY, **parts):
    """With runs of spaces as one."""
    status = {"replicas": [], "models": [], "pairings": [], "decisions": []} | parts
    with (console := Console(width=200)).capture() as captured:
        console.print(status_tables(status, period))
    return [" ".join(line.split()) for line in captured.get().splitlines()]


def test_why_a_replica_does_not_lend_is_kept_apart_from_why_it_does_not_borrow():
    reasons = {"unpaired_reason": "no drafter: n is not smaller", "withheld_reason": "is cordoned"}
    lines = shown(replicas=[replica("m#1", **reasons)])

    assert "- m#1: no drafter: n is not smaller" in lines
    assert "- m#1 does not lend: it is cordoned" in lines
    assert "emulated" not in "".join(lines)


def test_an_open_breaker_has_its_cause_and_a_paused_drafter_is_marked():
    pairing = {"target": "m#1", "drafter": "d#1", "reason": "a spare", "missed_deadlines": 3}
    pairing |= {"breaker": "open", "off_reason": "its breaker is open: it was late"}
    pairing |= dict.fromkeys(["rollback_ratio", "r_star", "accepted_length", "speed_up"])
    lines = shown(replicas=[replica("m#1"), replica("d#1", paused=True)], pairings=[pairing])

    assert "d#1 → m#1 breaker open - - - - 3" in lines
    assert "- d#1 → m#1: a spare; drafting is off, as its breaker is open: it was late" in lines
    assert "d#1 drafter paused 0 0 0% 0% 0%" in lines


def test_savings_are_shown_for_the_period_with_a_loss_named_as_one():
    lost = {"saved_s": -30, "drafter_s": 90, "net_s": -120, "net_money": -0.5}
    week = lost | {"covers_s": 7200, "lines": [lost | {"model": "m", "drafter": "d"}]}
    savings = {"day": {"lines": []}, "week": week}
    lines = shown(Period.WEEK, savings=savings)

    assert "Estimated savings in the 2.0 h since the router started" in lines
    assert "d → m (a loss) -30.0 s 1.5 min -2.0 min -0.5000" in lines
    assert "savings" not in "".join(shown(savings=savings))
