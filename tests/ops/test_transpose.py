import itertools

import numpy as np
import pytest
import torch

from mmops.layout import Batch, LayoutTensor
from mmops.ops import transpose
from mmops.testing import assert_close

FRAMES = np.arange(120).reshape(2, 3, 4, 5)


def test_data_and_layout_move_together():
    for order in itertools.permutations(range(4)):
        letters = "".join("FHWC"[axis] for axis in order)
        for given in (order, letters.lower()):
            result = transpose(LayoutTensor(FRAMES, "FHWC"), given)
            assert_close(result, LayoutTensor(FRAMES.transpose(order), letters))
            assert result.data.is_contiguous()


def test_plain_stays_plain():
    assert_close(transpose(torch.from_numpy(FRAMES), "CDHW"), torch.from_numpy(FRAMES).permute(3, 0, 1, 2))
    assert_close(transpose(FRAMES[None], [-1, 0, 1, 2, 3]), np.moveaxis(FRAMES[None], -1, 0))


def test_batches():
    a, b = FRAMES[0], FRAMES[1, :2]
    expected = Batch([a.transpose(2, 0, 1), b.transpose(2, 0, 1)], "CHW")
    for order in ((2, 0, 1), "CHW", ["CHW", (2, 0, 1)]):
        assert_close(transpose(Batch([a, b], "HWC"), order), expected)
    assert transpose(Batch([], "HWC"), (2, 0, 1)).layout == "CHW"
    with pytest.raises(ValueError, match="layouts must agree"):
        transpose(Batch([a, b], "HWC"), ["CHW", "WHC"])


@pytest.mark.parametrize("order", [(0, 1, 2), (0, 1, 2, 2), (0, 1, 2, 4), "NHWC"])
def test_a_wrong_order_raises(order):
    with pytest.raises(ValueError, match=r"order must .* 4 (axes|letters) .*, got"):
        transpose(LayoutTensor(FRAMES, "FHWC"), order)
