"""What a submodule of `mmcv.ops` has beside its ops."""

import pytest
import torch

from mmops import ops
from mmops.testing import assert_close

pytestmark = pytest.mark.usefixtures("installed")


def test_names_that_a_submodule_imports():
    import mmengine.model
    from mmcv.ops.carafe import carafe, normal_init, xavier_init

    assert (carafe, normal_init, xavier_init) == (
        ops.carafe,
        mmengine.model.normal_init,
        mmengine.model.xavier_init,
    )
    with pytest.raises(ImportError):
        from mmcv.ops.carafe import kaiming_init  # noqa: F401


def test_a_star_import_brings_them_too():
    names = {}
    exec("from mmcv.ops.multi_scale_deform_attn import *", names)
    assert names["MultiScaleDeformableAttention"] is ops.MultiScaleDeformableAttention
    assert names["F"] is torch.nn.functional and callable(names["ext_module"].ms_deform_attn_forward)


def test_helpers_run_on_mmops():
    from mmcv.ops.nms import NMSop
    from mmcv.ops.points_sampler import get_sampler_cls
    from mmcv.ops.sparse_modules import is_sparse_conv

    points, features = torch.rand(2, 9, 3), torch.rand(2, 4, 9)
    assert_close(
        get_sampler_cls("FS")()(points, features, 3), ops.PointsSampler([3], ["FS"])(points, features)
    )
    assert is_sparse_conv(ops.SubMConv2d(1, 1, 3)) and not is_sparse_conv(ops.SparseMaxPool2d(2))
    boxes = torch.tensor([[0.0, 0, 4, 4], [0, 0, 4, 5]])
    assert NMSop.apply(boxes, torch.tensor([0.1, 0.2]), 0.5, 0, 0, -1).tolist() == [1]


def test_functions_that_mmops_has_only_as_modules():
    from mmcv.ops.correlation import CorrelationFunction
    from mmcv.ops.psa_mask import PSAMaskFunction, psa_mask

    maps = torch.randn(2, 9, 4, 5)
    assert_close(CorrelationFunction.apply(maps, maps, 3), ops.Correlation(3, padding=1)(maps, maps))
    assert_close(psa_mask(maps, 0, 3), ops.PSAMask("collect", 3)(maps))
    assert_close(PSAMaskFunction.apply(maps, 1, 3), ops.PSAMask("distribute", 3)(maps))


def test_the_older_name_of_soft_nms_threshold():
    call = torch.tensor([[0.0, 0, 4, 4], [0, 0, 4, 5]]), torch.tensor([0.1, 0.2])
    assert_close(ops.soft_nms(*call, iou_thr=0.9), ops.soft_nms(*call, 0.9))
