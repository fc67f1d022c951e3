import collections
import dataclasses
import gc
import random
import weakref

import numpy as np
import pytest
import torch
from torch.fx.immutable_collections import immutable_dict, immutable_list
from torch.utils._pytree import tree_leaves, tree_map_only

import mmops
from mmops.layout import Batch, LayoutTensor
from mmops.parallel import DataContainer, gather, scatter, scatter_kwargs
from mmops.testing import assert_close
from mmops.testing.targets import temporary_backend

TWO = ["cpu", "cpu"]
# "meta" is a second device that every machine has. Only the reference copies to it.
ON_META = pytest.mark.filterwarnings("ignore::mmops.FallbackWarning")
Pair = collections.namedtuple("Pair", "rows name")


class Config(dict):
    def __init__(self, note, **items):
        super().__init__(items)
        self.note = note


class Attributes(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


class Rows(list):
    pass


class Span(tuple):
    def __new__(cls, rows, name):
        return super().__new__(cls, (rows, name))


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    rows: torch.Tensor
    name: str


def rows(count=4):
    return torch.arange(count * 3.0).view(count, 3)


@pytest.mark.parametrize("devices", [["cpu"], [-1], TWO, "CPU", torch.device("cpu", 0), (np.int64(-1),)])
def test_one_image_keeps_its_batch_axis_and_is_not_copied(devices):
    image = torch.rand(1, 3, 100, 100)
    ([listed],) = scatter([image], devices)
    (alone,) = scatter(image, devices)
    (collated,) = scatter(DataContainer([image], stack=True), devices)
    (bare,) = scatter(DataContainer(image, stack=True), devices)
    for part in (alone, listed, collated, bare):
        assert part.shape == (1, 3, 100, 100) and part.data_ptr() == image.data_ptr()


def test_one_cpu_gets_the_very_tensor():
    leaf = rows().requires_grad_()
    assert scatter({"x": leaf}, ["cpu"])[0]["x"] is leaf
    assert gather([{"x": leaf}], "cpu")["x"] is leaf


@pytest.mark.parametrize("count", range(1, 10))
@pytest.mark.parametrize("targets", [2, 3, 4])
def test_tensors_and_batches_split_as_chunk_does(count, targets, device):
    whole = rows(count)
    parts = scatter((whole, Batch(whole)), [device] * targets)
    assert_close([part for part, _ in parts], list(whole.chunk(targets)))
    assert_close([torch.stack(list(batch)) for _, batch in parts], list(whole.chunk(targets)))
    assert {tensor.device for tensor in tree_leaves(parts)} == {device}


@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (lambda x: Pair(x, "a"), lambda c: c.rows),
        (lambda x: Span(x, "a"), lambda c: c[0]),
        (lambda x: Rows([x, "a"]), lambda c: c[0]),
        (lambda x: Frozen(x, "a"), lambda c: c.rows),
        (lambda x: Config("a", x=x), lambda c: c["x"] if c.note == "a" else None),
        (lambda x: collections.OrderedDict(z=1, x=x), lambda c: list(c.values())[1]),
        (lambda x: collections.defaultdict(list, x=x), lambda c: c["x"] if c.default_factory else None),
        (lambda x: Attributes(x=x), lambda c: c.x),
        (lambda x: immutable_dict(x=x), lambda c: c["x"]),
        (lambda x: immutable_list([x]), lambda c: c[0]),
        (lambda x: collections.UserDict(x=x), lambda c: c["x"]),
        (lambda x: collections.deque([x]), lambda c: c[0]),
        (lambda x: torch.return_types.max((x, x)), lambda c: c.values),
    ],
)
def test_containers_keep_their_types_and_are_not_changed(wrap, unwrap):
    whole = rows()
    container = wrap(whole)
    parts = scatter(container, TWO)
    joined = gather(parts, "cpu")
    assert {type(each) for each in (*parts, joined)} == {type(container)}
    assert_close([unwrap(part) for part in parts], [whole[:2], whole[2:]])
    assert_close(unwrap(joined), whole)
    assert unwrap(container) is whole and unwrap(parts[0]).shape == (2, 3)


@pytest.mark.parametrize(
    "value", ["text", None, 3, np.zeros(4), {1}, torch.Size([2, 3]), Frozen, torch.nn.ReLU()]
)
def test_anything_else_goes_to_each_replica_and_comes_back_once(value):
    parts = scatter([rows(), value], TWO)
    assert [part[1] is value for part in parts] == [True, True]
    assert gather(parts, "cpu")[1] is value


def test_values_that_differ_between_replicas_are_all_kept():
    arrays = [np.zeros(2), np.ones(3)]
    joined = gather([{"n": 1, "a": arrays[0]}, {"a": arrays[1], "n": 2}], "cpu")
    assert joined["n"] == [1, 2] and all(a is b for a, b in zip(joined["a"], arrays, strict=True))


@pytest.mark.parametrize("empty", [[], {}, (), collections.OrderedDict()])
def test_empty_containers_at_any_depth(empty):
    args, kwargs = scatter_kwargs((), {"input": {"data": rows(), "unused": empty, "deep": [[empty]]}}, TWO)
    assert args == ((), ())
    for part, expected in zip(kwargs, rows().chunk(2), strict=True):
        assert_close(part["input"]["data"], expected)
        assert part["input"]["unused"] == empty and type(part["input"]["unused"]) is type(empty)
        assert part["input"]["deep"] == [[empty]]
    assert scatter(empty, TWO) == [empty, empty]
    assert gather([empty, empty], "cpu") == empty


def test_replicas_do_not_share_a_container_that_they_could_change():
    first, second = scatter({"log": [], "meta": {"flip": False}}, TWO)
    first["log"].append(1)
    first["meta"]["flip"] = True
    assert second == {"log": [], "meta": {"flip": False}}


def test_no_arguments_at_all():
    assert scatter_kwargs((), {}, TWO) == scatter_kwargs(None, None, TWO) == (((), ()), ({}, {}))


def test_a_short_batch_makes_no_replica_without_tensors():
    args, kwargs = scatter_kwargs([rows(1)], {"mode": "loss", "scale": torch.tensor(2), "rois": rows(0)}, TWO)
    assert len(args) == len(kwargs) == 1
    assert_close(args[0][0], rows(1))
    assert kwargs[0]["mode"] == "loss" and kwargs[0]["scale"] == 2 and kwargs[0]["rois"].shape == (0, 3)


@ON_META
def test_data_container_modes():
    metas = [[{"scale": torch.ones(2)}], [{"scale": torch.zeros(2)}]]
    batch = {
        "images": DataContainer([torch.rand(1, 3, 4, 4), torch.rand(1, 3, 6, 6)], stack=True),
        "boxes": DataContainer([[torch.rand(5, 4)], [torch.rand(0, 4)]]),
        "metas": DataContainer(metas, cpu_only=True),
        "kept": DataContainer(rows(2), cpu_only=True),
        "options": DataContainer({"a": 1}, cpu_only=True),
        "none": DataContainer([]),
    }
    parts = scatter(batch, ["meta"] * 3)
    assert [part["images"].shape for part in parts] == [(1, 3, 4, 4), (1, 3, 6, 6)]
    assert [part["boxes"][0].shape for part in parts] == [(5, 4), (0, 4)]
    assert all(part["images"].is_meta and part["boxes"][0].is_meta for part in parts)
    assert all(part["metas"] is chunk for part, chunk in zip(parts, metas, strict=True))
    assert_close([part["kept"] for part in parts], list(rows(2).chunk(2)))
    assert [(part["options"], part["none"]) for part in parts] == [({"a": 1}, [])] * 2


@ON_META
def test_gather_joins_the_chunks_of_data_containers():
    joined = gather([DataContainer([rows(1)], stack=True), DataContainer([rows(2)], stack=True)], "meta")
    assert joined.stack and [(each.shape[0], each.is_meta) for each in joined.data] == [(1, True), (2, True)]


def test_layouts_survive(device):
    frames = LayoutTensor(torch.rand(3, 4, 2, 2), "FNHW")
    images = Batch([torch.rand(size, 2, 3) for size in (1, 2, 3, 4)], "HWC")
    parts = scatter({"frames": frames, "images": images}, [device] * 2)
    assert [(each["frames"].layout, each["frames"].shape) for each in parts] == [("FNHW", (3, 2, 2, 2))] * 2
    assert [(each["images"].layout, len(each["images"])) for each in parts] == [("HWC", 2)] * 2
    assert {tensor.device for tensor in tree_leaves(parts)} == {device}
    joined = gather(parts, "cpu")
    assert (joined["frames"].layout, joined["images"].layout) == ("FNHW", "HWC")
    assert_close(tree_leaves(joined), tree_leaves([frames, images]))
    with pytest.raises(ValueError, match=r"outputs\[\*\] must have the same layout .*FNHW, NFHW"):
        gather([frames, LayoutTensor(frames.data, "NFHW")], "cpu")


def test_gradients_pass_both_ways_and_parts_may_change_in_place(device):
    whole = rows(5).requires_grad_()
    parts = scatter(whole * 1, [device] * 2)
    joined = gather([part.mul_(weight) for part, weight in zip(parts, (2, 3), strict=True)], "cpu")
    joined.add_(1).sum().backward()
    assert_close(whole.grad, torch.tensor([2.0, 2, 2, 3, 3])[:, None].expand(5, 3))


def test_second_derivatives():
    def cubes(whole):
        return gather([part**3 for part in scatter(whole, TWO, dim=1)], "cpu", dim=1)

    assert torch.autograd.gradgradcheck(cubes, rows(2).double().requires_grad_())


def random_tree(draw, count, depth):
    if depth == 0 or draw.random() < 0.2:
        tensor = torch.randn(draw.randint(0, 3), count).mul(9).t()
        return draw.choice([tensor, tensor.long(), tensor > 0, tensor.bfloat16(), "text", None, 1.5])
    items = [random_tree(draw, count, depth - 1) for _ in range(draw.randint(0, 4))]
    return draw.choice([items, tuple(items), dict(enumerate(items)), Pair(items, "a")])


@pytest.mark.parametrize("seed", range(25))
def test_gather_undoes_scatter_on_random_trees(seed):
    draw = random.Random(seed)
    count, targets = draw.randint(1, 9), draw.randint(1, 5)
    tree = [rows(count), random_tree(draw, count, 4)]
    parts = scatter(tree, ["cpu"] * targets)

    def plain(value):
        return repr(tree_map_only(torch.Tensor, lambda each: (each.dtype, each.tolist()), value))

    assert len(parts) == len(rows(count).chunk(targets))
    for at, part in enumerate(parts):
        assert plain(part) == plain(tree_map_only(torch.Tensor, lambda x, at=at: x.chunk(targets)[at], tree))
    assert plain(gather(parts, "cpu")) == plain(tree)


def test_nothing_waits_for_the_cycle_collector():
    gc.disable()
    try:
        whole = rows()
        parts = scatter({"a": [whole, DataContainer([rows(2), rows(2)])]}, TWO)
        joined = gather(parts, "cpu")
        alive = [weakref.ref(each) for each in tree_leaves([whole, parts, joined])]
        del whole, parts, joined
        assert [each() for each in alive] == [None] * 7
    finally:
        gc.enable()


def test_errors_name_the_path():
    with pytest.raises(ValueError, match=r"kwargs\['input'\]\['data'\] .* inputs\[0\]\.rows, .*2 .*got 1"):
        scatter_kwargs((Frozen(rows(), "a"),), {"input": {"data": rows(1)}}, TWO)
    with pytest.raises(ValueError, match=r"kwargs\['img'\] .* 1 devices, got a DataContainer with 2"):
        scatter_kwargs((), {"img": DataContainer([rows(), rows()], stack=True)}, ["cpu"])
    with pytest.raises(TypeError, match=r"inputs\[0\] must be a dense tensor"):
        scatter([rows().to_sparse()], TWO)
    with pytest.raises(ValueError, match=r"outputs\[\*\]\['a'\] must have the same type .*Tensor, NoneType"):
        gather([{"a": rows()}, {"a": None}], "cpu")
    with pytest.raises(ValueError, match=r"outputs\[\*\]\[0\] must have the same length .*got 1, 2"):
        gather([[[1]], [[1, 2]]], "cpu")


def test_a_container_that_holds_itself_raises_but_one_held_twice_does_not():
    shared = [rows()]
    assert len(gather(scatter([shared, shared], TWO), "cpu")) == 2
    loop = {"data": shared}
    shared.append(loop)
    with pytest.raises(
        ValueError, match=r"kwargs\['input'\]\['data'\]\[1\] is a container that holds itself"
    ):
        scatter_kwargs((), {"input": loop}, TWO)
    with pytest.raises(ValueError, match=r"outputs\[\*\]\['data'\]\[1\] is a container that holds itself"):
        gather([loop, loop], "cpu")


@pytest.mark.parametrize("name", ["tpu9", "", "cuda:x", "cuda:256", "cuda:100", "xpu:100", 100, -2])
def test_an_unknown_or_absent_device_raises(name):
    with pytest.raises(ValueError, match=rf"devices\[1\] must be .*got {name!r}"):
        scatter(rows(), ["cpu", name])
    with pytest.raises(ValueError, match=rf"device must be .*got {name!r}"):
        gather([rows()], name)


def test_the_destination_picks_the_backend():
    assert mmops.explain("scatter", {"x": rows()}, TWO).backend == "cpu"
    assert mmops.explain("gather", [rows()], "cpu").backend == "cpu"
    assert mmops.explain("scatter", rows(), ["meta"]).backend == "reference"


def test_a_plugins_kernels_serve_and_need_no_backward():
    plugin, calls = mmops.Backend("acme", "cpu", priority=10), []

    @plugin.kernel("scatter")
    def copy(tensors, device):
        calls.append(len(tensors))
        return [torch.from_numpy(each.numpy().copy()) for each in tensors]

    @plugin.kernel("gather")
    def join(tensors, device, dim):
        calls.append("gather")
        return torch.from_numpy(np.concatenate([each.numpy() for each in tensors], dim))

    whole = rows().requires_grad_()
    with temporary_backend(plugin):
        joined = gather([a * b for a, (b,) in scatter([whole, [rows()]], TWO)], "cpu")
    joined.sum().backward()
    assert calls == [2, 2, "gather"]
    assert_close(whole.grad, rows())


def test_a_kernel_serves_only_the_dtypes_that_it_declared():
    plugin = mmops.Backend("acme", "cpu", priority=10)
    plugin.kernel("scatter", dtypes=torch.float32)(lambda tensors, device: tensors)
    with temporary_backend(plugin):
        assert mmops.explain("scatter", rows(), TWO).backend == "acme"
        assert "got int64" in mmops.explain("scatter", [rows(), rows().long()], TWO).refusals["acme"]


@pytest.mark.parametrize(
    ("kernel", "expected"),
    [
        (lambda tensors, device: tensors, "a tensor on device meta"),
        (lambda tensors, device: [], "a list of 1"),
        (lambda tensors, device: [each.to(device)[None] for each in tensors], "shape"),
        (lambda tensors, device: [each.to(device).half() for each in tensors], "dtype"),
    ],
)
def test_a_wrong_copy_names_its_backend(kernel, expected):
    plugin = mmops.Backend("acme", "meta")
    plugin.kernel("scatter")(kernel)
    with temporary_backend(plugin), pytest.raises(mmops.KernelResultError, match=f"'acme'.*{expected}"):
        scatter(rows(), ["meta"])
