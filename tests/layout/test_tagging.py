import inspect
import itertools
import pickle

import pytest
import torch

import mmops
from mmops import ops
from mmops.layout import Batch, Layout, LayoutTensor
from mmops.layout._functions import takes_layouts
from mmops.testing import assert_close, temporary_backend

ROIS = torch.tensor([[0, 0.5, 1, 5, 4], [1, 2, 0, 6, 5.5]])


@pytest.fixture(autouse=True)
def reference():
    with mmops.use_backend("reference"):
        yield


def maps():
    return torch.rand(2, 4, 6, 7, generator=torch.Generator().manual_seed(0))


def ordered(tensor, letters, own="NCHW"):
    return LayoutTensor(torch.einsum(f"{own}->{letters}", tensor).contiguous(), letters)


def test_results_come_in_the_callers_order():
    expected = ops.roi_align(maps(), ROIS, (3, 5))
    assert type(expected) is torch.Tensor
    for letters in map("".join, itertools.permutations("NCHW")):
        assert_close(ops.roi_align(ordered(maps(), letters), ROIS, (3, 5)), ordered(expected, letters))


def test_each_argument_has_its_own_order():
    offset = torch.rand(2, 2, 3, 5)
    expected = ops.deform_roi_pool(maps(), ROIS, offset, (3, 5))
    result = ops.deform_roi_pool(maps(), rois=ROIS, offset=ordered(offset, "NHWC"), output_size=(3, 5))
    assert_close(result, LayoutTensor(expected, "NCHW"))


def test_a_tagged_empty_offset_is_no_offset():
    result = ops.deform_roi_pool(maps(), ROIS, LayoutTensor(torch.empty(0), "N"), 2)
    assert_close(result.data, ops.deform_roi_pool(maps(), ROIS, None, 2))


def test_gradients_reach_the_tagged_data():
    plain, tagged = maps().requires_grad_(), ordered(maps(), "NHWC")
    tagged.data.requires_grad_()
    ops.roi_align(plain, ROIS, 2).square().sum().backward()
    ops.roi_align(tagged, ROIS, 2).data.square().sum().backward()
    assert_close(tagged.data.grad, plain.grad.permute(0, 2, 3, 1))


@pytest.mark.parametrize(
    ("op", "rest", "shape"),
    [
        ("roi_align", (ROIS, 3), (2, 4, 3, 3)),
        ("deform_roi_pool", (ROIS, None, 3), (2, 4, 3, 3)),
        ("deform_conv2d", (torch.zeros(2, 2, 6, 7), torch.ones(5, 4, 1, 1)), (2, 5, 6, 7)),
    ],
)
def test_nhwc_is_not_copied_on_the_way_in_or_out(op, rest, shape):
    backend, seen = mmops.Backend("nhwc", "cpu"), []
    output = torch.zeros(shape).contiguous(memory_format=torch.channels_last)

    @backend.kernel(op, memory_format=torch.channels_last)
    def kernel(input, *_):
        seen.append(input.data_ptr())
        return output

    x = ordered(maps(), "NHWC")
    with temporary_backend(backend), mmops.use_backend("nhwc"):
        result = getattr(ops, op)(x, *rest)
        assert mmops.explain(op, x, *rest).conversions == []
    assert seen == [x.data.data_ptr()] and result.data.data_ptr() == output.data_ptr()
    assert result.layout == "NHWC" and result.data.is_contiguous()


@pytest.mark.parametrize("letters", ["????", "N?HW", "NC??"])
def test_an_unnamed_axis_is_taken_by_its_place(letters):
    result = ops.roi_align(LayoutTensor(maps(), letters), ROIS, 2)
    assert_close(result, LayoutTensor(ops.roi_align(maps(), ROIS, 2), "NCHW"))


@pytest.mark.parametrize(
    ("letters", "lack"), [("FCHW", "N"), ("HW??", "N or C"), ("NHW?", "C"), ("CHW", "N")]
)
def test_a_missing_axis_raises(letters, lack):
    x = LayoutTensor(maps() if len(letters) == 4 else maps()[0], letters)
    with pytest.raises(ValueError) as caught:
        ops.roi_align(x, ROIS, 2)
    assert str(caught.value) == (
        f"input must have the axes 'NCHW' in any order, got layout {letters!r}, which has no {lack}"
    )


def test_a_batch_is_no_feature_map():
    with pytest.raises(TypeError, match="input must be a tensor, got Batch"):
        ops.roi_align(Batch(maps(), "CHW"), ROIS, 2)


def test_the_function_is_still_itself():
    assert list(inspect.signature(ops.roi_align).parameters)[:3] == ["input", "rois", "output_size"]
    assert ops.roi_align.__doc__.startswith("Pool each region")
    assert pickle.loads(pickle.dumps(ops.roi_align)) is ops.roi_align
    assert ops.roi_align.__code__ is not ops.nms.__code__
    x = ordered(maps(), "NHWC")
    with pytest.raises(TypeError, match=r"roi_align\(\) got multiple values for argument 'input'"):
        ops.roi_align(x, ROIS, 2, input=x)
    with pytest.raises(TypeError, match="but 8 were given"):
        ops.roi_align(x, ROIS, 2, 1.0, 0, "avg", True, True)


def test_a_result_with_other_axes_keeps_the_order_of_those_it_shares():
    reduce = takes_layouts("N?C", x="NCHW")(lambda x: x.flatten(2).transpose(1, 2))
    assert_close(reduce(ordered(maps(), "CHWN")), LayoutTensor(maps().flatten(2).permute(1, 2, 0), "C?N"))


def test_further_axes_keep_their_names():
    first_channel = takes_layouts("NC...", x="NC...")(lambda x: x[:, :1])
    assert_close(first_channel(ordered(maps(), "NHWC")), ordered(maps()[:, :1], "NHWC"))


def test_compiles_whole_with_tagged_input_and_output():
    nchw = Layout("NCHW") if torch.__version__ >= "2.9" else "NCHW"  # Older compilers take no `str` subclass.

    def pool(x, rois):
        inside = ops.roi_align(LayoutTensor(x.data * 2, x.layout), rois, 2)
        return ops.roi_align(x, rois, 2), mmops.convert(inside, torch.float64, nchw)

    compiled = torch.compile(pool, fullgraph=True, dynamic=True, backend="aot_eager")
    for x in (ordered(maps(), "NHWC"), ordered(maps(), "NWHC")):
        assert_close(compiled(x, ROIS), pool(x, ROIS))


def test_exports_with_tagged_input_and_output():
    module, x = ops.RoIAlign(2), ordered(maps(), "NHWC")
    assert_close(torch.export.export(module, (x, ROIS)).module()(x, ROIS), module(x, ROIS))


def test_assert_close_compares_layouts():
    data = torch.rand(3, 3)
    wide, tall = LayoutTensor(data, "HW"), LayoutTensor(data, "WH")
    for actual, expected in [
        (wide, tall),
        (data, tall),
        ({"x": [wide]}, {"x": [tall]}),
        (Batch([wide]), Batch([tall])),
    ]:
        with pytest.raises(AssertionError, match=r"expected layout 'WH', got ('HW'|None)"):
            assert_close(actual, expected)
        assert_close(actual, expected, check_layout=False)
    with pytest.raises(AssertionError, match="not close"):
        assert_close(Batch([wide]), Batch([data + 1], "HW"))
