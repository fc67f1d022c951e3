"""Run as a script: saves what mmcv's own Python wrappers make, with nothing standing in for their kernels."""

import ast
import importlib
import inspect
import pickle
import re
import sys
from pathlib import Path
from unittest import mock

import torch

# Each layer's submodule, class and options. One with input shapes is plain torch in mmcv, so it can run.
NAS_FCOS = {
    "out_conv_cfg": {"kernel_size": 1, "bias": False, "groups": 4},
    "out_norm_cfg": {"type": "BN"},
    "out_conv_order": ("norm", "act", "conv"),
    "with_input1_conv": True,
    "input_norm_cfg": {"type": "GN", "num_groups": 2},
    "upsample_mode": "bilinear",
}
CONV = {"in_channels": 4, "out_channels": 6, "kernel_size": 3}
POOL = {"output_size": (2, 3), "output_channels": 4, "deform_fc_channels": 5}
LAYERS = [
    ("deform_conv", "DeformConv2d", CONV, None),
    ("deform_conv", "DeformConv2dPack", {**CONV, "groups": 2, "deform_groups": 2}, None),
    ("modulated_deform_conv", "ModulatedDeformConv2d", CONV, None),
    ("modulated_deform_conv", "ModulatedDeformConv2dPack", {**CONV, "bias": False}, None),
    ("deform_roi_pool", "DeformRoIPoolPack", POOL, None),
    ("deform_roi_pool", "ModulatedDeformRoIPoolPack", POOL, None),
    ("carafe", "CARAFEPack", {"channels": 4, "scale_factor": 2}, None),
    ("masked_conv", "MaskedConv2d", CONV, [(1, 4, 5, 5)]),
    ("saconv", "SAConv2d", {**CONV, "padding": 1}, [(1, 4, 6, 6)]),
    ("saconv", "SAConv2d", {**CONV, "use_deform": True}, None),
    ("multi_scale_deform_attn", "MultiScaleDeformableAttention", {"value_proj_ratio": 0.5}, None),
    ("focal_loss", "SigmoidFocalLoss", {"gamma": 2.0, "alpha": 0.25, "weight": torch.ones(3)}, None),
    ("sync_bn", "SyncBatchNorm", {"num_features": 4}, [(2, 4, 3, 3)]),
    ("cc_attention", "CrissCrossAttention", {"in_channels": 16}, [(2, 16, 4, 5)]),
    ("merge_cells", "SumCell", {"in_channels": 4, "out_channels": 6}, [(1, 4, 11, 7), (1, 4, 2, 9), [3, 2]]),
    (
        "merge_cells",
        "ConcatCell",
        {"in_channels": 4, "out_channels": 4, **NAS_FCOS},
        [(1, 4, 3, 9), (1, 4, 5, 7)],
    ),
    ("merge_cells", "GlobalPoolingCell", {"with_out_conv": False}, [(1, 4, 4, 2), (1, 4, 4, 6)]),
]
DETECTORS = [
    "dcnv2/faster-rcnn_r50_fpn_mdpool_1x_coco.py",
    "vfnet/vfnet_r50-mdconv-c3-c5_fpn_ms-2x_coco.py",
    "carafe/mask-rcnn_r50_fpn-carafe_1x_coco.py",
    "detectors/cascade-rcnn_r50-sac_1x_coco.py",
    "nas_fpn/retinanet_r50_nasfpn_crop640-50e_coco.py",
    "nas_fcos/nas-fcos_r50-caffe_fpn_nashead-gn-head_4xb4-1x_coco.py",
    "dino/dino-4scale_r50_8xb2-12e_coco.py",
]


def shown(default):
    """One of mmcv's defaults is a NumPy float."""
    return repr(float(default) if isinstance(default, float) else default)


def parameters(target):
    """Return the names and defaults of a function's or a class's arguments."""
    # A bound `Function.apply` takes what `forward` takes after its context.
    owner = target if inspect.isclass(target) else getattr(target, "__self__", None)
    is_function = hasattr(owner, "_backward_cls")
    found = list(inspect.signature(owner.forward if is_function else target).parameters.values())
    return [(p.name, None if p.default is p.empty else shown(p.default)) for p in found[is_function:]]


def detector_without_weights(name):
    import mmdet.models
    from mmdet.registry import MODELS
    from mmengine import Config, DefaultScope

    config = Config.fromfile(Path(mmdet.__file__).with_name(".mim") / "configs" / name)
    with (
        DefaultScope.overwrite_default_scope("mmdet"),
        mock.patch.multiple(
            torch.Tensor, uniform_=lambda tensor, *_, **__: tensor, normal_=lambda tensor, *_, **__: tensor
        ),
    ):
        return MODELS.build(config.model)


def record_layer(submodule, name, options, shapes):
    layer = getattr(importlib.import_module(f"mmcv.ops.{submodule}"), name)(**options).eval()
    for parameter in layer.parameters():
        parameter.data.normal_(std=0.3)
    inputs = [torch.randn(shape) if isinstance(shape, tuple) else tuple(shape) for shape in shapes or ()]
    with torch.no_grad():
        return {"state": layer.state_dict(), "inputs": inputs, "output": layer(*inputs) if shapes else None}


def record_detector(name):
    state = detector_without_weights(name).state_dict()
    for key, tensor in state.items():  # One number stands for all, so that the file is small.
        state[key] = tensor.new_ones(()).expand(tensor.shape)
    return state


def record_module(layer, arguments):
    module = layer(*arguments).eval()
    for parameter in module.parameters():
        parameter.data.normal_(std=0.3)
    attributes = [name for name in dir(module) if not name.startswith("_")]
    # A process group can't be pickled, so neither can mmcv's `SyncBatchNorm`.
    return {"attributes": attributes, "pickle": None if hasattr(module, "group") else pickle.dumps(module)}


def main(folder, *detectors):
    sys.modules["mmcv._ext"] = mock.MagicMock(__spec__=mock.Mock())
    import mmcv.ops

    torch.manual_seed(0)
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    modules = {name: module for name, module in sys.modules.items() if name.startswith("mmcv.ops.")}
    modules["mmcv.ops.merge_cells"] = importlib.import_module("mmcv.ops.merge_cells")
    classes = vars(modules["mmcv.ops.merge_cells"]) | vars(mmcv.ops)
    record = {
        "exported": list(mmcv.ops.__all__),
        "signatures": {
            name: {
                key: parameters(value)
                for key, value in vars(module).items()
                if (inspect.isroutine(value) or (inspect.isclass(value) and not issubclass(value, dict)))
                and getattr(getattr(value, "__self__", value), "__module__", None) == name
            }
            for name, module in modules.items()
        },
        "kernels": {
            f"{name}.{each.name}": re.findall(r"ext_module\.(\w+)", ast.unparse(each))
            for name, module in modules.items()
            for each in ast.parse(inspect.getsource(module)).body
            if isinstance(each, ast.ClassDef | ast.FunctionDef)
        },
        "names": {name: [key for key in vars(module) if key[:2] != "__"] for name, module in modules.items()},
        "modules": {
            name: record_module(classes[name], arguments)
            for name, arguments in pickle.loads(Path(folder, "arguments.pickle").read_bytes()).items()
            if name in classes
        },
        "layers": [record_layer(*layer) for layer in LAYERS],
        "detectors": {name: record_detector(name) for name in detectors},
    }
    torch.save(record, f"{folder}/mmcv.pt")


if __name__ == "__main__":
    main(*sys.argv[1:])
