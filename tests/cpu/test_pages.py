"""Large results lie in blocks that are used again."""

import copy
import multiprocessing
import pickle

import pytest
import torch

from mmops.backends.cpu._runtime import memory, pages
from mmops.ops import flip

pytestmark = pytest.mark.skipif(not pages.AVAILABLE, reason="blocks are kept on Linux only")


@pytest.fixture
def frame():
    pages.release()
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


@pytest.mark.parametrize("megabytes", [[5] * 20, [400] * 4, [1500]])
def test_what_is_kept_is_bounded(megabytes):
    tensors = [memory.empty([each << 20], torch.uint8) for each in megabytes]
    del tensors
    assert len(pages._kept) <= 8 and sum(map(len, pages._kept)) <= 1 << 30


def test_an_impossible_size_is_a_memory_error():
    with pytest.raises(MemoryError, match="can't allocate"):
        memory.empty([1 << 60], torch.uint8)
