"""A real `vllm serve` borrows from the fleet."""

import os
import signal

import pytest

from tests.fleet.served import LARGE, LENDING, SMALL
from tests.fleet.served.test_watching import samples
from tests.support.real_fleet import eventually
from tests.support.vllm_server import VllmServer, install_plugin, needs_vllm

pytestmark = [pytest.mark.fleet, needs_vllm]

GUEST = "guest"


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.extended)])
def test_vllm_takes_drafts_and_outlives_its_drafter(fleet, steady, tmp_path, ranks):
    expected = fleet.text(LARGE, max_tokens=100, speculation=False)
    flags = "--kv-cache-memory-bytes", "20000000", "--tensor-parallel-size", str(ranks)
    lent = {"plugin": install_plugin(tmp_path / "plugin"), "key": LENDING, "fleet": fleet.url}

    def answer():
        """Returns the share of its drafts that vLLM counts as accepted."""
        before = vllm.drafts()
        assert vllm.text(GUEST, max_tokens=100) == expected
        accepted, verified = (now - then for now, then in zip(vllm.drafts(), before, strict=True))
        return accepted / verified

    with VllmServer(tmp_path, steady["target"], GUEST, *flags, **lent) as vllm:
        vllm.wait_until_healthy()
        eventually(lambda: answer() > 0.7)
        (pairing,) = eventually(lambda: [p for p in fleet.pairings(GUEST) if p["accepted"]])
        assert pairing["transport"] == "tcp"
        assert 0 < pairing["wait_share"] < 1
        assert pairing["target"] in fleet.spectre("status")
        assert len(fleet.replicas(GUEST)) == 1
        eventually(lambda: samples(fleet, GUEST).get("draft_wait_seconds_total"))
        eventually(lambda: fleet.replica(SMALL)["draft_sessions"] == 0)

        def kill():
            os.kill(fleet.replica(SMALL)["pid"], signal.SIGKILL)

        assert vllm.interrupted(GUEST, kill, max_tokens=100)[0] == expected
        eventually(lambda: answer() > 0.7, 180)
        assert "The plugin has failed" not in vllm.output
    eventually(lambda: not fleet.replicas(GUEST))
