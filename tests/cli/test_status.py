from rich.console import Console

from spectre_ray.cli.status_tables import status_tables


def test_why_a_replica_does_not_lend_is_kept_apart_from_why_it_does_not_borrow():
    replica = {
        "id": "m#1",
        "model": "m",
        "device": "cpu",
        "policy": "auto",
        "running": 0,
        "waiting": 0,
    }
    replica |= {"load": {"busy_share": 0, "lent_share": 0}, "kv_blocks": 8, "kv_blocks_used": 0}
    replica |= {"unpaired_reason": "no drafter: n is not smaller", "withheld_reason": "is cordoned"}
    status = {"replicas": [replica], "models": [], "pairings": [], "decisions": []}

    with (console := Console(width=200)).capture() as shown:
        console.print(status_tables(status))

    assert "- m#1: no drafter: n is not smaller\n" in shown.get()
    assert "- m#1 does not lend: it is cordoned\n" in shown.get()
    assert "emulated" not in shown.get()
