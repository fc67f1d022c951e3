import itertools

import pytest
import torch

from mmops.ops import TINShift, tin_shift
from mmops.testing import assert_close


def looped(input, shift):
    result, run = torch.zeros_like(input), input.shape[2] // shift.shape[1]
    for clip, frame, channel in itertools.product(*map(range, input.shape[:3])):
        source = frame - int(shift[clip, channel // run])
        if 0 <= source < input.shape[1]:
            result[clip, frame, channel] = input[clip, source, channel]
    return result


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("groups", [1, 2, 6])
def test_against_a_loop(device, dtype, groups):
    input = torch.randn(3, 6, 4, 2).to(dtype).permute(0, 2, 1, 3)
    shift = torch.randint(-5, 6, (groups, 3), dtype=torch.int32).T
    input[0, 0, 0, 0] = torch.nan
    assert_close(TINShift()(input.to(device), shift.to(device)), looped(input, shift), rtol=0, atol=0)


def test_the_gradient_moves_the_other_way():
    input = torch.zeros(1, 3, 1, 1, requires_grad=True)
    tin_shift(input, torch.tensor([[1]])).backward(torch.tensor([10.0, 20, 30]).view(1, 3, 1, 1))
    assert input.grad.flatten().tolist() == [20, 30, 0]


def test_no_clips_and_a_shift_past_every_frame():
    assert tin_shift(torch.ones(0, 3, 2, 2), torch.ones(0, 2, dtype=torch.int32)).shape == (0, 3, 2, 2)
    assert not tin_shift(torch.ones(1, 3, 2, 2), torch.tensor([[2**63 - 1, -(2**63)]])).any()


@pytest.mark.parametrize(
    ("shape", "message"), [((2, 2), r"\(1, G\), got \(2, 2\)"), ((1, 4), "6 channels, got 4")]
)
def test_a_shift_of_the_wrong_shape(shape, message):
    with pytest.raises(ValueError, match=message):
        tin_shift(torch.ones(1, 3, 6, 2), torch.ones(shape, dtype=torch.int32))
