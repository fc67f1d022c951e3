"""Starting kernels on torch's threads, by whichever entry this torch has, and interrupting them."""

import contextlib
import ctypes
import signal
import threading
import types

import numpy as np
import pytest
import torch

from mmops.backends.cpu._runtime import jit, pool
from mmops.backends.cpu._runtime.libraries import torch_library
from mmops.backends.cpu._runtime.threads import run_parts, run_tasks, take, thread_count, thread_number
from mmops.ops import flip, roi_align

needs_timer = pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="this system has no interval timer")
Body = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)
ParallelFor = ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_int64] * 3, Body, ctypes.c_void_p)


@jit.kernel
def count_visits(queue, visits, begun):
    begun[thread_number(queue)] += 1
    task = take(queue)
    while task < len(visits):
        visits[task] += 1
        task = take(queue)


@jit.kernel
def mark_parts(begin, end, starts, failing):
    if begin <= failing < end:
        raise IndexError("the failing part")
    for at in range(begin, end):
        starts[at] += begin + 1


@pytest.mark.parametrize("count", [1, 2, 3])
def test_each_task_is_taken_once_and_each_thread_has_a_number(threads, count):
    threads(3)
    visits, begun = np.zeros(10_000, np.int64), np.zeros(3, np.int64)
    run_tasks(count_visits, count, visits, begun, order=np.random.default_rng(0).permutation(len(visits)))
    assert (visits == 1).all() and begun.tolist() == [1] * count + [0] * (3 - count)


def test_parts_are_even(threads):
    starts = np.zeros(7, np.int64)
    run_parts(mark_parts, thread_count(1e9), 7, starts, -1)
    assert starts.tolist() == [1, 1, 1, 1, 5, 5, 5]


@pytest.mark.parametrize("failing", [0, 6])
def test_an_error_on_any_thread_reaches_the_caller(threads, failing):
    with pytest.raises(IndexError, match="the failing part"):
        run_parts(mark_parts, 2, 7, np.zeros(7, np.int64), failing)


@pytest.mark.parametrize("entry", ["torch_parallel_for", "GOMP_parallel", "__kmpc_fork_call"])
@pytest.mark.parametrize(
    ("loop", "parts"),
    [((0, 7, 1), [(0, 3), (3, 6), (6, 7)]), ((5, 7, 1), [(5, 6), (6, 7)]), ((0, 8, 4), [(0, 4), (4, 8)])],
)
def test_each_entry_to_the_pool(threads, entry, loop, parts):
    library = torch_library("libiomp5md") or torch_library("torch_cpu")
    if not hasattr(library, entry):
        pytest.skip(f"this torch and its OpenMP runtime have no {entry}")
    names = entry, "omp_get_thread_num", "omp_get_num_threads"
    found = pool.find_pool(types.SimpleNamespace(**{name: getattr(library, name) for name in names}))
    threads(3)
    seen = {}
    body = Body(lambda begin, end, job: seen.update({threading.get_ident(): (begin, end, job)}))
    assert found.entry == entry and ParallelFor(found.parallel_for)(*loop, body, 42) == 0
    assert sorted(seen.values()) == [(*part, 42) for part in parts]


def test_there_may_be_no_pool():
    assert pool.find_pool(None, object()) is None


class Interrupt(KeyboardInterrupt):
    pass


@contextlib.contextmanager
def interrupted_after(seconds):
    """Expect the block to end by an interrupt. It gets a list that is filled when that is raised."""
    raised = []

    def interrupt(*_):
        raised.append(True)
        raise Interrupt

    before = signal.signal(signal.SIGALRM, interrupt)
    try:
        with pytest.raises(Interrupt):
            signal.setitimer(signal.ITIMER_REAL, seconds)
            yield raised
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)


def pooling():
    input, rois = torch.randn(1, 96, 50, 60), torch.tensor([[0.0, 2, 3, 40, 45]] * 100)
    return lambda: roi_align(input, rois, 7)


def flipping_onto_kept_pages():
    frame = torch.randint(256, (2160, 1920, 3), dtype=torch.uint8)
    return lambda: flip(frame, vertical=True)


@needs_timer
@pytest.mark.parametrize("make", [pooling, flipping_onto_kept_pages])
def test_an_interrupt_always_arrives_and_the_next_call_works(threads, make):
    call = make()
    expected = call()
    for turn in range(60):
        with interrupted_after(0.002 + turn * 0.00007) as raised:
            while not raised:
                call()
        assert torch.equal(call(), expected)


@needs_timer
def test_interrupts_during_the_first_call(in_new_process, tmp_path):
    program = """
import signal, threading, torch
from mmops import use_backend
from mmops.ops import bbox_overlaps

def interrupt(*_):
    global raised
    raised += 1
    raise KeyboardInterrupt

signal.signal(signal.SIGALRM, interrupt)
boxes, raised, caught, result = torch.tensor([[0.0, 0, 2, 2], [1, 0, 3, 2]]), 0, 0, None
while result is None:
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.02 * 1.5**caught)
        with use_backend("cpu"):
            result = bbox_overlaps(boxes[:1], boxes[1:])
        signal.setitimer(signal.ITIMER_REAL, 0)
    except KeyboardInterrupt:
        caught += 1
print(raised == caught > 1, round(result.item(), 3))
"""
    assert in_new_process(program, NUMBA_CACHE_DIR=tmp_path) == "True 0.333"
