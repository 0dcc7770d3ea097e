"""Two ranks of a GPU's engine, as processes joined by gloo, give one rank's answers.

As a program, `test_gpu_ranks CHECKPOINT PORT INDEX` is one of them.
"""

import json
import subprocess
import sys
from functools import partial
from pathlib import Path

import torch

from spectre_ray.engine.engine import Engine, Limits
from spectre_ray.engine.gpu_runner import GpuRunner
from spectre_ray.engine.group import Group
from spectre_ray.engine.listener import listen
from spectre_ray.engine.loading import load_model
from spectre_ray.engine.passes import Passes
from spectre_ray.engine.request import Sampling
from spectre_ray.engine.setup import Rank
from spectre_ray.kernels.gpu.sampling import pick
from spectre_ray.kernels.torch_backend import TorchKernels
from spectre_ray.models.checkpoint import Checkpoint
from tests.support.gpu import DEVICE, FakeGpu, fast_ops
from tests.support.memory_fleet import make_engine, make_request, plain

SHARDED = [Sampling(), Sampling(1.5, seed=1), Sampling(1.5, 0.9, 5, seed=2), Sampling(2, min_p=0.2)]
GATHERED = [Sampling(1.5, top_p=0.8, seed=3), Sampling(frequency_penalty=1)]
REQUESTS = [make_request(0, 6, sampling=sampling) for sampling in SHARDED + GATHERED]


class Counting(Group):
    widest = 0

    def all_gather(self, x):
        self.widest = max(self.widest, x.shape[1])
        return super().all_gather(x)


def rank(folder, port, index):
    checkpoint, ops = Checkpoint(Path(folder)), fast_ops()._replace(pick=pick)
    group = Counting(Rank(index, 2, ("127.0.0.1", port), "127.0.0.1"), torch.device("cpu"))
    model = load_model(checkpoint, TorchKernels(DEVICE, ops=ops), max_positions=128, ranks=group)
    passes = Passes(model, 8, ranks=group, ops=ops)
    if index:
        passes.follow()
    engine = Engine(
        GpuRunner(passes, FakeGpu()), checkpoint.tokenizer(), checkpoint.end_tokens, Limits(128, 8)
    )
    for request in REQUESTS:
        group.widest = 0
        print(json.dumps([plain(engine, request).tokens, group.widest]), flush=True)


def test_ranks_pick_one_ranks_tokens_and_share_only_candidates_where_they_can(tiny, pytestconfig):
    with listen("127.0.0.1", 0) as probe:
        command = [
            sys.executable,
            "-m",
            "tests.engine.test_gpu_ranks",
            tiny,
            str(probe.getsockname()[1]),
        ]
    start = partial(subprocess.Popen, cwd=pytestconfig.rootpath, text=True, stdout=subprocess.PIPE)
    with start([*command, "0"]) as first, start([*command, "1"], stderr=subprocess.PIPE) as second:
        lines, _ = first.communicate()
        assert "EOFError" in second.communicate()[1]  # it does not outlive rank 0
    answers, widths = zip(
        *(json.loads(x) for x in lines.splitlines() if x.startswith("[[")), strict=True
    )

    assert list(answers) == [plain(make_engine(tiny), request).tokens for request in REQUESTS]
    assert [width < 10 for width in widths] == [True] * len(SHARDED) + [False] * len(GATHERED)


if __name__ == "__main__":
    rank(sys.argv[1], *map(int, sys.argv[2:]))
