import importlib
import os
import subprocess
import sys
import types
from pathlib import Path

import pytest
import torch
from torch import nn

import mmops
import mmops.compat
import mmops.parallel
from mmops.compat.mmcv.names import SUBMODULES
from mmops.testing import assert_close

pytestmark = pytest.mark.usefixtures("installed")

INSTALLS_AND_SPAWNS = """
import multiprocessing, os, sys

def report():
    from mmcv.ops import nms
    from mmengine.registry import MODELS
    print(nms.__module__, MODELS.get("DCNv2").__name__, flush=True)

if __name__ == "__main__":
    before = dict(os.environ)
    import mmops.compat
    assert dict(os.environ) == before and not {"mmcv", "mmengine"} & set(sys.modules)
    try:
        import mmcv.ops
    except ModuleNotFoundError as error:
        print("without", error.name, flush=True)
    mmops.compat.install()
    report()
    worker = multiprocessing.get_context("spawn").Process(target=report)
    worker.start()
    worker.join()
"""


def test_does_nothing_until_called_then_reaches_a_spawned_worker_and_writes_nothing(tmp_path):
    def files():
        roots = [Path(importlib.util.find_spec(name).origin).parent for name in ("mmcv", "mmengine")]
        paths = [path for root in roots for path in root.rglob("*") if "__pycache__" not in path.parts]
        return {path: path.stat().st_mtime for path in paths if path.is_file()}

    before = files()
    (tmp_path / "script.py").write_text(INSTALLS_AND_SPAWNS)
    done = subprocess.run([sys.executable, tmp_path / "script.py"], capture_output=True, text=True)
    expected = ["without mmcv._ext", *["mmops.ops.nms ModulatedDeformConv2dPack"] * 2]
    assert done.stdout.splitlines() == expected, done.stderr
    assert files() == before


def test_a_second_call_changes_nothing(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", "mine")
    mmops.compat.install()
    finders, path = list(sys.meta_path), os.environ["PYTHONPATH"]
    mmops.compat.install()
    assert (sys.meta_path, os.environ["PYTHONPATH"]) == (finders, path)
    assert path.split(os.pathsep)[1:] == ["mine"]


def test_a_compiled_mmcv_that_is_already_imported_is_refused(monkeypatch):
    compiled = types.ModuleType("mmcv._ext")
    compiled.__file__ = "mmcv/_ext.so"
    monkeypatch.setitem(sys.modules, "mmcv._ext", compiled)
    with pytest.raises(RuntimeError, match=r"already imported, from mmcv/_ext\.so.*before you.*`mmops run`"):
        mmops.compat.install()


def test_without_mmcv_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "mmcv", None)
    with pytest.raises(ModuleNotFoundError, match=r"pip install mmcv-lite.*\[mmdet\]"):
        mmops.compat.install()


@pytest.mark.parametrize("name", ["nms", "roi_align", "carafe", "point_sample", "deform_roi_pool"])
def test_importing_a_submodule_does_not_hide_the_function_of_its_name(name):
    submodule = importlib.import_module(f"mmcv.ops.{name}")
    package = importlib.import_module("mmcv.ops")
    assert getattr(package, name) is getattr(submodule, name) is getattr(mmops.ops, name)


def test_every_kind_of_suppression_is_in_the_submodule_nms():
    from mmcv.ops.nms import nms_match, nms_quadri, nms_rotated, soft_nms

    ops = mmops.ops
    assert (nms_match, nms_quadri, nms_rotated, soft_nms) == (
        (ops.nms_match, ops.nms_quadri, ops.nms_rotated, ops.soft_nms)
    )


def test_autograd_functions_apply_their_op():
    from mmcv.ops.roi_align import RoIAlignFunction

    input, rois = torch.arange(1.0, 17).view(1, 1, 4, 4), torch.tensor([[0.0, 0, 0, 3, 3]])
    assert RoIAlignFunction.apply(input, rois, 2).flatten().tolist() == [2.5625, 4, 8.3125, 9.75]


def test_the_function_of_sync_batch_norm_uses_and_updates_the_callers_tensors():
    from mmcv.ops.sync_bn import SyncBatchNormFunction

    input, layer = torch.randn(4, 3, 5, 2, requires_grad=True), torch.nn.BatchNorm2d(3, momentum=0.3)
    torch.nn.init.normal_(layer.weight)
    mean, variance, leaves = torch.zeros(3), torch.ones(3), (input, layer.weight, layer.bias)
    ours = SyncBatchNormFunction.apply(input, mean, variance, *leaves[1:], 0.3, 1e-5, None, 1, "default")
    expected, upstream = layer(input), torch.randn_like(ours)
    assert_close((ours, mean, variance), (expected, layer.running_mean, layer.running_var))
    assert_close(*[torch.autograd.grad(each, leaves, upstream) for each in (ours, expected)])


def test_the_backward_function_of_the_fused_leaky_relu_gives_its_gradients():
    fused = importlib.import_module("mmcv.ops.fused_bias_leakyrelu")
    leaves = torch.randn(2, 3, 4, requires_grad=True), torch.randn(3, requires_grad=True)
    out, upstream = fused.fused_bias_leakyrelu(*leaves, 0.1, 2.0), torch.randn(2, 3, 4)
    gradients = fused.FusedBiasLeakyReLUFunctionBackward.apply(upstream, out, 0.1, 2.0)
    assert_close(gradients, torch.autograd.grad(out, leaves, upstream))


def test_mmcvs_own_steps_give_the_overlap_of_boxes_with_the_vertices_sorted():
    steps = importlib.import_module("mmcv.ops.diff_iou_rotated")
    boxes = torch.rand(2, 1, 200, 5, dtype=torch.float64) * torch.tensor([3, 3, 3, 3, 6]) + 0.2
    boxes[1, :, :5] = boxes[0, :, :5]
    first, second = map(steps.box2corners, boxes)
    crossings, is_crossing = steps.box_intersection(first, second)
    inside = steps.box_in_box(first, second)
    vertices, mask = steps.build_vertices(first, second, *inside, crossings, is_crossing)
    areas, _ = steps.calculate_area(steps.sort_indices(vertices, mask), vertices)
    assert_close(areas, steps.oriented_box_intersection_2d(first, second)[0])


def test_a_missing_kernel_imports_and_raises_when_used():
    from mmcv._ext import border_align_forward

    with pytest.raises(NotImplementedError, match=r"does not have mmcv\._ext\.border_align_forward\. "):
        border_align_forward(1, size=2)


def test_a_name_that_mmcv_lacks_does_not_import():
    with pytest.raises(ImportError):
        from mmcv.ops import RoIAlgin  # noqa: F401
    with pytest.raises(ModuleNotFoundError):
        import mmcv.ops.soft_nms  # noqa: F401


def test_every_submodule_has_its_names():
    for module, names in SUBMODULES.items():
        assert all(callable(getattr(importlib.import_module(module), name)) for name in names)


def test_parallel():
    from mmcv.parallel import DataContainer, MMDataParallel, MMDistributedDataParallel, collate, scatter
    from mmcv.parallel.data_container import DataContainer as FromSubmodule

    assert FromSubmodule is DataContainer is mmops.parallel.DataContainer
    assert MMDistributedDataParallel is mmops.parallel.DistributedDataParallel
    images = torch.randn(2, 3, 4, 4)
    batch = collate([{"input": DataContainer(image, stack=True)} for image in images], samples_per_gpu=2)
    assert torch.equal(scatter(batch, [-1])[0]["input"], images)
    assert torch.equal(MMDataParallel(nn.ReLU(), device_ids=[-1])(**batch), images.relu())


def test_mmcv_builds_the_registered_layers():
    from mmcv.cnn import build_conv_layer, build_norm_layer, build_plugin_layer, build_upsample_layer
    from mmcv.cnn.bricks.transformer import build_attention

    ops = mmops.ops
    built = {
        ops.DeformConv2dPack: build_conv_layer({"type": "DCN"}, 4, 4, 3),
        ops.ModulatedDeformConv2dPack: build_conv_layer({"type": "DCNv2"}, 4, 4, 3),
        ops.SAConv2d: build_conv_layer({"type": "SAC"}, 4, 4, 3),
        ops.CARAFEPack: build_upsample_layer({"type": "carafe"}, 4, 2),
        ops.MultiScaleDeformableAttention: build_attention({"type": "MultiScaleDeformableAttention"}),
        ops.CrissCrossAttention: build_plugin_layer({"type": "CrissCrossAttention"}, in_channels=8)[1],
        ops.SyncBatchNorm: build_norm_layer({"type": "MMSyncBN"}, 4)[1],
    }
    assert [type(layer) for layer in built.values()] == list(built)


def test_a_layer_that_the_project_registered_stays(monkeypatch):
    from mmengine.registry import MODELS

    monkeypatch.setenv("PYTHONPATH", "")
    monkeypatch.setitem(MODELS.module_dict, "DCN", nn.Conv2d)
    mmops.compat.install()
    assert MODELS.get("DCN") is nn.Conv2d


def test_mmengine_applies_dcn_offset_lr_mult():
    from mmengine.optim import build_optim_wrapper

    model = nn.Sequential(mmops.ops.ModulatedDeformConv2dPack(4, 4, 3))
    config = {"optimizer": {"type": "SGD", "lr": 1.0}, "paramwise_cfg": {"dcn_offset_lr_mult": 0.1}}
    groups = build_optim_wrapper(model, config).optimizer.param_groups
    assert [group["lr"] for group in groups] == [1.0, 1.0, 0.1, 0.1]


def test_mmengine_converts_and_reverts_sync_batch_norm():
    from mmengine.model import convert_sync_batchnorm, revert_sync_batchnorm

    converted = convert_sync_batchnorm(nn.BatchNorm2d(3), "mmcv")
    assert type(converted) is mmops.ops.SyncBatchNorm
    x = torch.randn(2, 3, 4, 4)
    reverted = revert_sync_batchnorm(converted)
    assert reverted is not converted
    torch.testing.assert_close(reverted(x), converted(x))


def test_collect_env_names_mmops():
    from mmcv.utils import collect_env

    assert f"mmops {mmops.__version__}" in collect_env()["MMCV Compiler"]
