"""How a fleet starts."""

import shutil
import signal

import pytest
from tokenizers import Tokenizer, models

from tests.support.checkpoints import write_tokenizer
from tests.support.real_fleet import Served, emulated

pytestmark = pytest.mark.fleet


def test_a_replica_that_cannot_start_ends_the_command_with_the_cause(tmp_path, weightless):
    broken = shutil.copytree(weightless, tmp_path / "broken")
    write_tokenizer(broken, Tokenizer(models.BPE({str(digit): digit for digit in range(10)}, [])))

    with Served(tmp_path, {"models": [emulated("m", broken, 1)]}) as fleet:
        assert fleet.process.wait(180) == 1
        assert "a replica cannot start: m: its tokenizer has no words" in fleet.output
        assert "Traceback" not in fleet.output


@pytest.mark.extended
def test_stock_serve_run_starts_the_same_file(tmp_path, weightless):
    args = {"models": [emulated("m", weightless, 1)]}
    with Served(tmp_path, args, command=("serve", "run", "--address", "local")) as fleet:
        fleet.wait_until_healthy()
        assert fleet.complete("m")["usage"]["completion_tokens"] == 64
        fleet.process.send_signal(signal.SIGINT)
