"""Large results lie in blocks that are used again."""

import copy
import mmap
import multiprocessing
import pickle
import sys
from pathlib import Path

import pytest
import torch

import mmops
from mmops.backends.cpu._runtime import memory, pages, torch_private
from mmops.ops import flip

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="blocks are kept on Linux only")


@pytest.fixture
def frame():
    mmops.empty_cache()
    return torch.randint(256, (1080, 1920, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    "hold", [lambda x: x[5], torch.Tensor.detach, torch.Tensor.numpy, torch.Tensor.untyped_storage]
)
def test_a_block_is_used_again_only_once_nothing_holds_it(frame, hold):
    result = flip(frame, vertical=True)
    address, holder = result.data_ptr(), hold(result)
    del result
    other = flip(frame, horizontal=True)
    assert other.data_ptr() != address
    del holder
    assert flip(frame, horizontal=True).data_ptr() == address


def test_a_result_is_an_ordinary_tensor(frame):
    result, expected = flip(frame, vertical=True), frame.flip(0)
    assert result._base is None and result.untyped_storage().nbytes() == expected.nbytes
    copies = [copy.deepcopy(result), pickle.loads(pickle.dumps(result)), result.share_memory_()]
    flip(frame, horizontal=True)
    assert all(torch.equal(each, expected) for each in copies)


@pytest.mark.parametrize("rows", [0, 500, 3000])
def test_resizing_a_result_keeps_its_values_and_frees_its_block(frame, rows):
    result = flip(frame, vertical=True)
    address, kept = result.data_ptr(), min(rows, len(frame))
    result.resize_(rows, 1920, 3).untyped_storage().resize_(result.nbytes)
    assert flip(frame, horizontal=True).data_ptr() == address
    assert torch.equal(result[:kept], frame.flip(0)[:kept])


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [
        (torch_private, "torch_library", lambda name: object()),
        (torch, "UntypedStorage", type("WithoutCdata", (), {})),
        (torch_private, "_read", lambda storage: bytes(200)),
    ],
    ids=["no allocator", "no address", "another layout"],
)
def test_without_torchs_private_parts_torch_allocates(frame, monkeypatch, owner, name, value):
    monkeypatch.setattr(owner, name, value)
    monkeypatch.setattr(torch_private, "storage_fields", torch_private.storage_fields.__wrapped__)
    result = flip(frame, vertical=True)
    assert torch.equal(result, frame.flip(0)) and result.untyped_storage().resizable()
    del result
    assert pages.kept_bytes() == 0


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("shape", [(2, 3, 700, 500), (1, 1, 2000, 1000), (3000, 700, 1, 1)])
def test_strides_are_torchs_whatever_the_default_device(shape, channels_last):
    expected = torch.empty(shape, memory_format=torch.channels_last if channels_last else None)
    with torch.device("meta"):
        tensor = memory.empty(shape, torch.float32, channels_last)
    assert (tensor.shape, tensor.stride(), tensor.device) == (shape, expected.stride(), expected.device)


def test_a_forked_child_writes_to_its_own_pages(frame):
    result = flip(frame, vertical=True)
    child = multiprocessing.get_context("fork").Process(target=result.numpy().fill, args=(0,), daemon=True)
    child.start()
    child.join(120)
    assert child.exitcode == 0 and torch.equal(result, frame.flip(0))


@pytest.mark.parametrize("megabytes", [[5] * 50, [400] * 4, [1500]])
def test_what_is_kept_is_bounded(megabytes):
    mmops.empty_cache()
    tensors = [memory.empty([each << 20], torch.uint8) for each in megabytes]
    del tensors
    assert pages.kept_bytes() <= min(1 << 30, 32 * 1.25 * megabytes[0] * 2**20)


def test_emptying_the_cache_unmaps_kept_blocks_and_spares_those_in_use(frame):
    result = flip(frame, vertical=True)
    make_and_free(100, 300)
    mapped = mapped_bytes()
    mmops.empty_cache()
    assert mapped - mapped_bytes() >= 400e6 and torch.equal(result, frame.flip(0))


def test_an_impossible_size_is_a_memory_error():
    with pytest.raises(MemoryError, match="can't allocate"):
        memory.empty([1 << 60], torch.uint8)


def mapped_bytes():
    return int(Path("/proc/self/statm").read_text().split()[0]) * mmap.PAGESIZE


@pytest.fixture
def cap_memory():
    """Cap the address space at so many megabytes above what is mapped at the start of the test."""
    import resource

    mmops.empty_cache()
    before, mapped = resource.getrlimit(resource.RLIMIT_AS), mapped_bytes()
    yield lambda megabytes: resource.setrlimit(resource.RLIMIT_AS, (mapped + megabytes * 10**6, before[1]))
    resource.setrlimit(resource.RLIMIT_AS, before)


def make_and_free(*megabytes):
    for each in megabytes:
        memory.empty([each * 10**6], torch.uint8)


@pytest.mark.parametrize("megabytes", [330, 690])
def test_kept_blocks_are_given_back_before_an_allocation_fails(cap_memory, megabytes):
    make_and_free(100, 170, 260)
    assert pages.kept_bytes() >= 530e6
    cap_memory(700)
    assert memory.empty([megabytes * 10**6], torch.uint8).nbytes == megabytes * 10**6


def test_under_a_cap_kept_blocks_leave_room_for_torch(cap_memory):
    cap_memory(700)
    make_and_free(100, 170, 260)
    assert torch.empty(330 * 10**6, dtype=torch.uint8).nbytes == 330 * 10**6
