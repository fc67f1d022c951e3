import math
import random

import pytest
import torch
from torch.nn.functional import grid_sample

import mmops
from mmops.backends.reference.multi_scale_deform_attn import multi_scale_deform_attn as reference_kernel
from mmops.ops import (
    MultiScaleDeformableAttention,
    MultiScaleDeformableAttnFunction,
    multi_scale_deformable_attn_pytorch,
)
from mmops.testing import assert_close

BACKENDS = ["reference", "cpu"]
LEVELS = [(4, 5), (2, 3)]


def oracle(value, levels, locations, weights):
    """One `grid_sample` for each head and level."""
    heads = []
    for head in range(value.shape[2]):
        total, start = 0, 0
        for level, (height, width) in enumerate(levels):
            image = (
                value[:, start : start + height * width, head].transpose(1, 2).unflatten(2, (height, width))
            )
            samples = grid_sample(image, 2 * locations[:, :, head, level] - 1, align_corners=False)
            total = total + torch.einsum("ncqp,nqp->nqc", samples, weights[:, :, head, level])
            start += height * width
        heads.append(total)
    return torch.cat(heads, dim=2)


def draw(levels=LEVELS, images=2, queries=5, heads=2, channels=4, points=3, dtype=torch.float32):
    samples = (images, queries, heads, len(levels), points)
    value = torch.randn(images, sum(h * w for h, w in levels), heads, channels, dtype=dtype)
    # Odd 2048ths are exact in float32, and on small maps never on a kink of the interpolation.
    locations = (2 * torch.randint(-200, 1224, (*samples, 2)) + 1) / 2048
    return value, locations.to(dtype), torch.randn(samples, dtype=dtype)


def with_gradients(function, levels, inputs, upstream):
    leaves = value, locations, weights = [each.detach().requires_grad_() for each in inputs]
    output = function(value, levels, locations, weights)
    return output, *torch.autograd.grad(output, leaves, upstream.to(output.dtype))


def run(backend, levels, inputs, upstream):
    with mmops.use_backend(backend):
        return with_gradients(multi_scale_deformable_attn_pytorch, levels, inputs, upstream)


def random_problem(seed, dtype=torch.float32):
    torch.manual_seed(seed)
    rng = random.Random(seed)
    levels = [(rng.randint(1, 7), rng.randint(1, 7)) for _ in range(rng.randint(1, 5))]
    images, queries, heads = rng.randint(1, 3), rng.randint(1, 20), rng.randint(1, 3)
    channels = rng.choice([1, 5, 16, 17, 32, 33, 64, 70])
    inputs = draw(levels, images, queries, heads, channels, rng.randint(1, 9), dtype)
    return levels, inputs, torch.randn(images, queries, heads * channels, dtype=dtype)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_equals_grid_sample(backend, dtype):
    tight = {"rtol": 1e-11, "atol": 1e-11} if dtype == torch.float64 else {}
    for seed in range(20):
        problem = random_problem(seed, dtype)
        assert_close(run(backend, *problem), with_gradients(oracle, *problem), **tight)


@pytest.mark.parametrize("seed", range(20))
def test_hostile_locations_and_weights(seed):
    levels, (value, locations, weights), upstream = random_problem(seed)
    hostile = torch.tensor([math.nan, math.inf, -math.inf, 1e30, -1e30, 3e38, 0, 1])
    locations.view(-1)[torch.randint(locations.numel(), (8,))] = hostile
    weights.view(-1)[torch.randint(weights.numel(), (2,))] = torch.tensor([math.nan, 0])
    problem = levels, (value, locations, weights), upstream
    actual = run("cpu", *problem)
    assert_close(actual, run("reference", *problem))
    touched = ~locations.isfinite().flatten(3).all(3) | weights.isnan().flatten(3).any(3)
    assert torch.equal(actual[0].isnan(), touched.repeat_interleave(value.shape[3], dim=2))


@pytest.mark.parametrize("images, heads", [(1, 1), (1, 3), (2, 2)])
def test_threads_change_no_bit(images, heads):
    torch.manual_seed(0)
    inputs = draw(images=images, queries=1501, heads=heads, channels=40)
    problem = LEVELS, inputs, torch.randn(images, 1501, heads * 40)
    before, results = torch.get_num_threads(), []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            results.append(run("cpu", *problem))
    finally:
        torch.set_num_threads(before)
    assert_close(*results, rtol=0, atol=0)
    assert_close(results[1], with_gradients(oracle, *problem))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("wanted", range(3))
def test_one_gradient_alone(backend, wanted):
    levels, inputs, upstream = random_problem(0)
    expected = with_gradients(oracle, levels, inputs, upstream)[1 + wanted]
    inputs[wanted].requires_grad_()
    with mmops.use_backend(backend):
        multi_scale_deformable_attn_pytorch(inputs[0], levels, *inputs[1:]).backward(upstream)
    assert_close(inputs[wanted].grad, expected)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("wide", range(3))
def test_one_input_in_float64(backend, wide):
    levels, inputs, upstream = random_problem(1)
    mixed = [each.double() if at == wide else each for at, each in enumerate(inputs)]
    actual = run(backend, levels, mixed, upstream)
    assert [each.dtype for each in actual] == [each.dtype for each in (mixed[0], *mixed)]
    assert_close([each.float() for each in actual], with_gradients(oracle, levels, inputs, upstream))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("autocast", [False, True])
def test_half_values_are_rounded_once(backend, dtype, autocast):
    value, locations, weights = draw()
    with mmops.use_backend(backend):
        expected = multi_scale_deformable_attn_pytorch(value.to(dtype).float(), LEVELS, locations, weights)
        with torch.autocast("cpu", dtype, enabled=autocast):
            actual = multi_scale_deformable_attn_pytorch(value.to(dtype), LEVELS, locations, weights)
    assert torch.equal(actual, expected.to(dtype))


@pytest.mark.parametrize("backend", BACKENDS)
def test_levels_start_where_the_index_says(backend):
    value, locations, weights = draw()
    with mmops.use_backend(backend):
        actual = MultiScaleDeformableAttnFunction.apply(
            value.roll(6, 1), LEVELS, [6, 0], locations, weights, 64
        )
    assert_close(actual, oracle(value, LEVELS, locations, weights))


@pytest.mark.parametrize("keyword", ["spatial_shapes", "value_spatial_shapes"])
def test_the_levels_go_by_either_keyword(keyword):
    value, locations, weights = draw()
    call = {keyword: LEVELS, "sampling_locations": locations, "attention_weights": weights}
    assert_close(
        multi_scale_deformable_attn_pytorch(value, **call), oracle(value, LEVELS, locations, weights)
    )
    with pytest.raises(TypeError, match="spatial_shapes"):
        multi_scale_deformable_attn_pytorch(value, LEVELS, **call)


def test_overlapping_levels_raise():
    value, locations, weights = draw()
    with pytest.raises(ValueError, match=r"level_start_index .*\[20, 6\].*got \[0, 0\]"):
        MultiScaleDeformableAttnFunction.apply(value, LEVELS, [0, 0], locations, weights, 64)


def test_reference_gives_nan_for_levels_that_nobody_checked():
    value, locations, weights = draw()
    levels = torch.tensor([[4, 5], [9, 9]]), torch.tensor([0, 20])
    assert reference_kernel(value, *levels, locations, weights).isnan().all()


def attention(**options):
    torch.manual_seed(0)
    module = MultiScaleDeformableAttention(8, num_heads=2, num_levels=2, num_points=3, dropout=0.0, **options)
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    return module


@pytest.mark.parametrize("columns", [2, 4])
@pytest.mark.parametrize("batch_first", [False, True])
def test_module_follows_the_paper(columns, batch_first):
    module = attention(batch_first=batch_first, value_proj_ratio=1.5)
    query, position, identity = torch.randn(3, 2, 5, 8)
    value, padding, anchors = torch.randn(2, 26, 8), torch.rand(2, 26) < 0.3, torch.rand(2, 5, 2, columns)

    offsets = module.sampling_offsets(query + position).view(2, 5, 2, 2, 3, 2)
    weights = module.attention_weights(query + position).view(2, 5, 2, 6).softmax(3).view(2, 5, 2, 2, 3)
    unit = 1 / torch.tensor([[[[5, 4], [3, 2]]]]) if columns == 2 else anchors[..., 2:] / 6
    locations = anchors[:, :, None, :, None, :2] + offsets * unit[:, :, None, :, None]
    projected = (module.value_proj(value) * ~padding[..., None]).view(2, 26, 2, 6)
    expected = identity + module.output_proj(oracle(projected, LEVELS, locations, weights))

    def arranged(tensor):
        return tensor if batch_first else tensor.transpose(0, 1)

    tokens = [arranged(each) for each in (value, identity, position)]
    levels = torch.tensor(LEVELS), torch.tensor([0, 20])
    assert_close(
        module(arranged(query), None, *tokens, padding, anchors, *levels, attn_mask=None), arranged(expected)
    )


def test_module_defaults_to_self_attention_and_takes_the_residual_by_its_old_name():
    module, query = attention(), torch.randn(26, 2, 8)
    where = {"reference_points": torch.rand(2, 26, 1, 2), "spatial_shapes": LEVELS}
    plain = module(query, **where)
    assert_close(plain, module(query, value=query, identity=query, **where))
    assert_close(module(query, residual=torch.zeros_like(query), **where) + query, plain)


def test_module_starts_with_heads_looking_all_around():
    module = MultiScaleDeformableAttention(16, num_levels=2, num_points=3)
    layers = ["sampling_offsets", "attention_weights", "value_proj", "output_proj"]
    assert list(module.state_dict()) == [f"{layer}.{part}" for layer in layers for part in ("weight", "bias")]
    compass = torch.tensor([[1, 0], [1, 1], [0, 1], [-1, 1], [-1, 0], [-1, -1], [0, -1], [1, -1.0]])
    expected = torch.stack([compass * distance for distance in (1, 2, 3, 1, 2, 3)], dim=1)
    for _ in range(2):
        assert_close(module.sampling_offsets.bias.view(8, 6, 2), expected)
        zeros = [name for name, parameter in module.named_parameters() if not parameter.any()]
        assert zeros == [
            "sampling_offsets.weight",
            "attention_weights.weight",
            "attention_weights.bias",
            "value_proj.bias",
            "output_proj.bias",
        ]
        for parameter in module.parameters():
            torch.nn.init.ones_(parameter)
        module.init_weights()


def test_an_enclosing_mmengine_module_keeps_the_weights():
    from mmengine.model import ModuleList

    module = attention()
    before = module.value_proj.weight.clone()
    ModuleList([module]).init_weights()
    assert torch.equal(module.value_proj.weight, before)


@pytest.mark.parametrize("images, queries", [(2, 0), (0, 5)])
def test_module_with_nothing_to_do_gives_zero_gradients(images, queries):
    module, anchors = attention(batch_first=True), torch.rand(images, queries, 2, 2)
    query, value = torch.randn(images, queries, 8), torch.randn(images, 26, 8)
    output = module(query, value=value, reference_points=anchors, spatial_shapes=LEVELS)
    output.sum().backward()
    assert output.shape == query.shape
    assert not any(parameter.grad.any() for parameter in module.parameters())


@pytest.mark.parametrize("autocast", [False, True])
def test_module_in_half_precision_tells_pixels_apart(autocast):
    module = MultiScaleDeformableAttention(1, 1, 1, 1, dropout=0.0, batch_first=True)
    torch.nn.init.ones_(module.value_proj.weight)
    torch.nn.init.ones_(module.output_proj.weight)
    dtype = torch.float32 if autocast else torch.bfloat16
    value = (torch.arange(1024) % 8).view(1, -1, 1).to(dtype)
    anchors = ((torch.arange(1000, 1008) + 0.5) / 1024).view(1, 8, 1, 1).expand(1, 8, 1, 2).clone()
    anchors[..., 1] = 0.5
    where = {"reference_points": anchors, "spatial_shapes": [(1, 1024)]}
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        output = module.to(dtype)(value.new_zeros(1, 8, 1), value=value, **where)
    assert output.flatten().tolist() == [1, 2, 3, 4, 5, 6, 7, 0]


@pytest.mark.parametrize(
    "change, error, message",
    [
        ({"reference_points": None}, TypeError, "reference_points must be a tensor, got NoneType"),
        (
            {"reference_points": torch.rand(2, 5, 2, 3)},
            ValueError,
            r"\(2, 5, 2, 2 or 4\), got \(2, 5, 2, 3\)",
        ),
        (
            {"reference_points": torch.rand(5, 2, 2, 2)},
            ValueError,
            r"\(2, 5, 2, 2 or 4\), got \(5, 2, 2, 2\)",
        ),
        ({"value": torch.rand(2, 26, 8)}, ValueError, r"value .*\(length, 2, 8\), got \(2, 26, 8\)"),
        ({"spatial_shapes": [(2, 13)]}, ValueError, r"spatial_shapes .*\(2, 2\), got \(1, 2\)"),
        ({"spatial_shapes": [(4, 5), (3, 3)]}, ValueError, "26 positions.*add up to 29"),
        (
            {"key_padding_mask": torch.ones(26, 2) > 0},
            ValueError,
            r"key_padding_mask .*\(2, 26\), got \(26, 2\)",
        ),
    ],
)
def test_module_names_what_is_wrong(change, error, message):
    call = {
        "value": torch.rand(26, 2, 8),
        "reference_points": torch.rand(2, 5, 2, 2),
        "spatial_shapes": LEVELS,
    }
    with pytest.raises(error, match=message):
        attention()(torch.rand(5, 2, 8), **{**call, **change})


def test_heads_must_share_the_channels_equally():
    with pytest.raises(ValueError, match="multiple of num_heads, 8, got 20"):
        MultiScaleDeformableAttention(20)


@pytest.mark.parametrize("counts", [[3, 6, 3], [2, 2, 2], [1, 0, 4]])
def test_levels_with_different_numbers_of_points_add_up(counts, host_backend):
    shapes = [(4, 5), (3, 2), (1, 1)]
    sizes = (2, 27, 2, 3), (2, 5, 2, sum(counts), 2), (2, 5, 2, sum(counts))
    leaves = value, locations, weights = [torch.rand(size, requires_grad=True) for size in sizes]
    levels = zip(
        value.split([20, 6, 1], 1), shapes, locations.split(counts, 3), weights.split(counts, 3), strict=True
    )
    expected = sum(
        mmops.ops.multi_scale_deformable_attn(level, [shape], places.unsqueeze(3), shares.unsqueeze(3))
        for level, shape, places, shares in levels
    )
    actual = mmops.ops.multi_scale_deformable_attn(value, shapes, locations, weights, points_per_level=counts)
    results = [(each, *torch.autograd.grad(each.square().sum(), leaves)) for each in (actual, expected)]
    torch.testing.assert_close(*results)
    with pytest.raises(ValueError, match="a count for each of 3 levels"):
        mmops.ops.multi_scale_deformable_attn(value, shapes, locations, weights, points_per_level=counts[:2])
    with pytest.raises(ValueError, match=r"sampling_locations must have shape \(N, queries, heads, 3, 2\)"):
        mmops.ops.multi_scale_deformable_attn(value, shapes, locations, weights, points_per_level=[1, 1, 1])
