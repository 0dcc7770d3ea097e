"""The kernels' thread pool."""

import threading

import numba
import numpy as np
import pytest
import torch

from spectre_ray.kernels.cpu.matmul import matmul
from spectre_ray.kernels.cpu.packing import Arena, pack
from spectre_ray.kernels.cpu.threads import ThreadPool, job_of, run_all


@pytest.mark.parametrize("threads", [2, 3])
def test_many_small_jobs_in_a_row_are_each_complete_on_return(threads):
    # Small integers make every sum exact, so any difference is a lost or late task.
    random, pool, arena = np.random.default_rng(0), ThreadPool(threads), Arena().take
    weights = [random.integers(-8, 8, (size, 24)) for size in (5, 130, 700, 1500)]
    packed = [pack(torch.from_numpy(weight).bfloat16(), arena) for weight in weights]
    jobs = [(i % 4, random.integers(-8, 8, (1 + i % 3, 24))) for i in range(3000)]

    products = [matmul(x.astype(np.float32), packed[i], pool.board).copy() for i, x in jobs]

    for (i, x), product in zip(jobs, products, strict=True):
        assert np.array_equal(product[:, : len(weights[i])], x @ weights[i].T)


@pytest.mark.parametrize("threads", [1, 3])
def test_a_pools_threads_end_when_it_is_dropped(threads):
    before = set(threading.enumerate())
    pool = ThreadPool(threads)
    started = set(threading.enumerate()) - before
    matmul(
        np.ones((1, 8), np.float32), pack(torch.ones(900, 8).bfloat16(), Arena().take), pool.board
    )
    assert sum(thread.is_alive() for thread in started) == threads - 1

    del pool

    assert not any(thread.is_alive() for thread in started)


@numba.njit
def mark(marks, task):
    marks[task] = 1


marking = job_of(mark)


@numba.njit(nogil=True)
def mark_all(board, marks):
    run_all(board, marking((marks,)), len(marks))


def test_a_task_that_cannot_be_compiled_raises_its_error_and_is_tried_again(monkeypatch):
    def fail(_):
        raise OSError("the disk is full")

    pool, marks = ThreadPool(2), np.zeros(50)
    with monkeypatch.context() as patch:
        patch.setattr(mark, "compile", fail)
        with pytest.raises(OSError, match="the disk is full"):
            mark_all(pool.board, marks)
    assert not marks.any()

    mark_all(pool.board, marks)
    assert marks.all()
