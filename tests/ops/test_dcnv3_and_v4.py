import math

import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

from mmops import convert, ops
from mmops.layout import LayoutTensor
from tests.export.models import randomised
from tests.ops.plain_dcn import packed, plain_dcnv3

SAME = (3, 3), (1, 1), (1, 1), (1, 1)
# The size of the result for a map of 4 by 5, and the options.
WINDOWS = {
    "usual": ((4, 5), (*SAME, 2, 1.0, False)),
    "scaled, no center": ((4, 5), (*SAME, 1, 2.0, True)),
    "all unequal": ((2, 5), ((3, 2), (2, 1), (1, 1), (1, 2), 2, 0.7, False)),
    "flat, no center": ((4, 1), ((1, 5), (1, 3), (0, 0), (1, 1), 3, 1.0, True)),
}


def inputs(name, images=1, dtype=torch.float64):
    size, (kernel, *_, groups, _, remove_center) = WINDOWS[name]
    samples = groups * (math.prod(kernel) - remove_center)
    shapes = (images, 4, 5, 6), (images, *size, 2 * samples), (images, *size, samples)
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]


def with_gradients(output, leaves):
    upstream = torch.linspace(-1, 2, output.numel(), dtype=output.dtype).view(output.shape)
    return output, *torch.autograd.grad(output, leaves, upstream)


@pytest.mark.parametrize("name", WINDOWS)
def test_values_and_gradients_are_those_of_a_plain_loop(name):
    options = WINDOWS[name][1]
    leaves = input, offset, mask = inputs(name, images=1 if name == "usual" else 2)
    expected = with_gradients(plain_dcnv3(*leaves, *options), leaves)
    assert_close(with_gradients(ops.dcnv3(*leaves, *options), leaves), expected)
    assert_close(
        with_gradients(ops.dcnv4(input, packed(offset, mask, options[4]), *options), leaves), expected
    )


@pytest.mark.parametrize("width", [1, 7, 41, 55, 333])
def test_zero_offsets_get_the_slope_toward_the_next_pixel_and_none_from_the_padding(width, host_backend):
    input, offset = torch.randn(1, 1, width, 1), torch.zeros(1, 1, width, 6, requires_grad=True)
    output = ops.dcnv3(input, offset, torch.ones(1, 1, width, 3), (1, 3), padding=(0, 1))
    slopes = F.pad(F.pad(input.flatten(), (0, 2)).diff(), (1, 0)).unfold(0, 3, 1)
    assert_close(torch.autograd.grad(output.sum(), offset)[0][0, 0, :, ::2], slopes, atol=1e-3, rtol=0)


def test_the_defaults_with_equal_weights_are_average_pooling():
    input = torch.randn(2, 9, 8, 5)
    expected = F.avg_pool2d(input.movedim(3, 1), 3, 1, 1).movedim(1, 3)
    offset, mask = torch.zeros(2, 9, 8, 18), torch.full((2, 9, 8, 9), 1 / 9)
    assert_close(ops.dcnv3(input, offset, mask), expected)
    assert_close(ops.dcnv4(input, torch.zeros(2, 9, 8, 27), softmax=True), expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_keeps_the_pixels_of_a_wide_map_apart(dtype):
    tensors = [torch.randn(1, 2, 700, last).to(dtype) for last in (4, 18, 9)]
    assert_close(ops.dcnv3(*tensors), ops.dcnv3(*[each.float() for each in tensors]).to(dtype))


def test_any_strides_tags_and_no_images():
    tensors = inputs("usual", 2, torch.float32)
    tagged = [LayoutTensor(each.movedim(3, 1).contiguous(), "NCHW") for each in tensors]
    result = ops.dcnv3(*tagged, [3, 3], groups=2)
    assert result.layout == "NCHW"
    assert_close(result.data.movedim(1, 3), ops.dcnv3(*tensors, groups=2))
    assert ops.dcnv3(*inputs("usual", 0), groups=2).shape == (0, 4, 5, 6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, o, m: ops.dcnv3(x, o, m), r"offset must have shape \(1, 4, 5, 18\)"),
        (lambda x, o, m: ops.dcnv3(x, o, o, groups=2), r"mask must have shape \(1, 4, 5, 18\)"),
        (lambda x, o, m: ops.dcnv3(x, o, m, groups=4), "multiple of groups, 4"),
        (lambda x, o, m: ops.dcnv3(x, o, m, 7), "smaller than kernel_size"),
        (lambda x, o, m: ops.dcnv3(x, o, m, 2, remove_center=True), "odd kernel_size"),
        (lambda x, o, m: ops.dcnv4(x, o, groups=2), "at least groups . points . 3 = 54"),
        (lambda x, o, m: ops.DCNv3(6, group=4), "multiple of group, 4"),
        (lambda x, o, m: ops.DCNv3(stride=2), "stride must be 1"),
        (lambda x, o, m: ops.DCNv4(kernel_size=5), "pad must be"),
        (lambda x, o, m: ops.DCNv4(dw_kernel_size=2), "must be odd"),
        (lambda x, o, m: ops.DCNv4(6, group=2)(x.flatten(1, 2)), r"\(H, W\) of the 20 pixels"),
    ],
)
def test_wrong_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(*inputs("usual"))


def linear(state, name, input):
    return F.linear(input, state[f"{name}.weight"], state.get(f"{name}.bias"))


def depthwise(state, name, maps):
    weight, bias = state[f"{name}.weight"], state[f"{name}.bias"]
    return F.conv2d(maps.movedim(3, 1), weight, bias, padding="same", groups=4).movedim(1, 3)


def gated(state, sampled, value, query):
    weight, bias = (state[f"center_feature_scale_proj_{name}"] for name in ("weight", "bias"))
    share = F.linear(query, weight, bias).sigmoid().repeat_interleave(2, dim=3)
    return sampled * (1 - share) + value * share


def checkpoint(**shapes):
    """A weight of each shape, with its bias, and the gate's two parameters."""
    state = {
        "center_feature_scale_proj_weight": torch.randn(2, 4),
        "center_feature_scale_proj_bias": torch.randn(2),
    }
    for name, shape in shapes.items():
        state |= {f"{name}.weight": torch.randn(shape), f"{name}.bias": torch.randn(shape[0])}
    return {name: each.double() for name, each in state.items()}


def test_dcnv3_loads_a_checkpoint_of_internimage():
    convolution = {"dw_conv.0": (4, 1, 5, 5), "dw_conv.1.1": (4,)}
    state = checkpoint(**convolution, offset=(32, 4), mask=(16, 4), input_proj=(4, 4), output_proj=(4, 4))
    layer = ops.DCNv3(
        4, 3, 5, group=2, offset_scale=2, center_feature_scale=True, remove_center=True
    ).double()
    layer.load_state_dict(state)
    assert list(layer.state_dict()) == list(state)
    input = torch.randn(1, 3, 4, 4).double()
    norm = state["dw_conv.1.1.weight"], state["dw_conv.1.1.bias"]
    query = F.gelu(F.layer_norm(depthwise(state, "dw_conv.0", input), (4,), *norm, eps=1e-6))
    value, mask = (
        linear(state, "input_proj", input),
        linear(state, "mask", query).view(1, 3, 4, 2, 8).softmax(4),
    )
    sampled = plain_dcnv3(value, linear(state, "offset", query), mask.flatten(3), *SAME, 2, 2.0, True)
    assert_close(layer(input), linear(state, "output_proj", gated(state, sampled, value, query)))
    assert "dw_conv.1.0.running_mean" in ops.DCNv3(norm_layer="BN", act_layer="relu").state_dict()


def test_dcnv4_loads_a_checkpoint_of_flash_internimage():
    state = checkpoint(
        offset_mask_dw=(4, 1, 3, 3), offset_mask=(56, 4), value_proj=(4, 4), output_proj=(4, 4)
    )
    del state["output_proj.bias"]
    layer = ops.DCNv4(
        4, group=2, dw_kernel_size=3, center_feature_scale=True, output_bias=False, act_layer="GELU"
    )
    layer.double().load_state_dict(state)
    assert list(layer.state_dict()) == list(state)
    input = torch.randn(1, 3, 4, 4).double()
    value = linear(state, "value_proj", input)
    by_group = linear(state, "offset_mask", depthwise(state, "offset_mask_dw", input))[..., :54].view(
        1, 3, 4, 2, 27
    )
    sampled = plain_dcnv3(
        value, by_group[..., :18].flatten(3), by_group[..., 18:].flatten(3), *SAME, 2, 1, False
    )
    expected = linear(state, "output_proj", gated(state, sampled, value, sampled))
    assert_close(layer(input.flatten(1, 2), (3, 4)), expected.flatten(1, 2))
    assert list(ops.DCNv4(without_pointwise=True).state_dict()) == ["offset_mask.weight", "offset_mask.bias"]


def test_dcnv4_finds_the_channels_of_a_tagged_sequence():
    layer, input = randomised(ops.DCNv4(4, group=2)), torch.randn(2, 9, 4)
    result = layer(convert(LayoutTensor(input, "N?C"), layout="NC?"))
    assert_close(result.data, layer(input, (3, 3)).mT)


class Both(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.v3, self.v4 = ops.DCNv3(6, group=2, remove_center=True), ops.DCNv4(6, group=3)

    def forward(self, maps):
        return self.v4(self.v3(maps).flatten(1, 2), maps.shape[1:3])


def test_the_layers_compile_whole_and_train_under_autocast():
    model = randomised(Both())
    compiled = torch.compile(model, backend="eager", fullgraph=True, dynamic=True)
    for shape in [(2, 4, 5, 6), (3, 7, 8, 6)]:
        maps = torch.randn(shape, requires_grad=True)
        assert_close(with_gradients(compiled(maps), [maps]), with_gradients(model(maps), [maps]))
    with torch.autocast("cpu"):
        output = model(maps)
    assert output.dtype == torch.bfloat16
    assert all(grad.isfinite().all() and grad.any() for grad in with_gradients(output, [*model.parameters()]))
