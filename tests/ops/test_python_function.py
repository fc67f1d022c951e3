import cv2
import pytest
import torch

from mmops.layout import Batch, LayoutTensor
from mmops.ops import python_function
from mmops.testing import assert_close

A, B = torch.rand(2, 4, 3), torch.rand(5, 1, 3)
IMAGE, BATCH = LayoutTensor(A, "HWC"), Batch([A, B], "HWC")


def test_an_output_of_the_same_rank_inherits_the_first_inputs_layout():
    result = python_function(lambda x, y: (x + y, x.sum(2)), IMAGE, LayoutTensor(A, "???"))
    assert_close(result, (LayoutTensor(A + A, "HWC"), A.sum(2)))
    assert_close(python_function(torch.neg, A), -A)


def test_stated_layouts():
    result = python_function(lambda x: (x.sum(2), -x, x.shape[0]), BATCH, output_layouts=["hw", None, ""])
    heights = Batch([torch.tensor(2), torch.tensor(5)], "")
    assert_close(result, (Batch([A.sum(2), B.sum(2)], "HW"), Batch([-A, -B], "HWC"), heights))
    assert python_function(lambda x: x.permute(2, 0, 1), A, output_layouts="CHW").layout == "CHW"


def test_a_layout_from_fn_is_kept():
    assert python_function(lambda x: LayoutTensor(x.permute(2, 0, 1), "CHW"), BATCH).layout == "CHW"


def test_a_single_input_goes_to_every_sample():
    assert_close(python_function(torch.mul, BATCH, A[0, 0]), Batch([A * A[0, 0], B * A[0, 0]], "HWC"))


def test_numpy_outputs():
    result = python_function(lambda x: cv2.resize(x.numpy(), (6, 7)), BATCH)
    assert result.layout == "HWC" and [each.shape for each in result] == [(7, 6, 3)] * 2


def test_no_outputs_and_no_samples():
    seen = []
    assert python_function(seen.append, BATCH) is None and seen[0] is A and seen[1] is B
    assert_close(python_function(torch.neg, BATCH[:0]), BATCH[:0])
    empty = python_function(torch.aminmax, BATCH[:0], output_layouts=["C", "H"])
    assert_close(empty, (Batch([], "C"), Batch([], "H")))


def test_gradients_pass():
    x = torch.ones(2, 2, requires_grad=True)
    python_function(lambda x: 3 * x, LayoutTensor(x, "HW")).data.sum().backward()
    assert x.grad.tolist() == [[3, 3], [3, 3]]


@pytest.mark.parametrize(
    ("fn", "inputs", "layouts", "error", "message"),
    [
        (torch.neg, (), None, ValueError, "at least 1 input, got 0"),
        (lambda x, y: x, (BATCH,), None, TypeError, r"inputs must suit fn\(x, y\), got 1"),
        (lambda x: x, (A, A), None, TypeError, r"inputs must suit fn\(x\), got 2"),
        (torch.add, (BATCH, BATCH[:1]), None, ValueError, r"one number of samples, got \[2, 1\]"),
        (torch.neg, (BATCH,), ["HWC", "HWC"], ValueError, "each of the 1 outputs of fn, got 2"),
        (lambda x: (x, x), (IMAGE,), "HWC", ValueError, "each of the 2 outputs of fn, got 1"),
        (torch.neg, (IMAGE,), "HW", ValueError, "layout of output 0 of fn must have 3 letters"),
        (torch.neg, (IMAGE,), "HHC", ValueError, "output_layouts must name each axis once"),
        (lambda x: x.unbind(), (BATCH,), None, ValueError, "2 outputs as for sample 0, got 5 for sample 1"),
        (str, (IMAGE,), None, TypeError, "output 0 of fn must be a tensor or a NumPy array, got str"),
        (torch.neg, ([A, B],), None, TypeError, "input 0 must be .*, got list"),
        ("x + 1", (A,), None, TypeError, "fn must be callable"),
    ],
)
def test_errors(fn, inputs, layouts, error, message):
    with pytest.raises(error, match=message):
        python_function(fn, *inputs, output_layouts=layouts)
