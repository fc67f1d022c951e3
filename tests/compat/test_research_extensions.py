"""The adapter `extensions`, called as the repositories call what they compile."""

import importlib
import os
import subprocess
import sys
from unittest import mock

import pytest
import torch
from torch.testing import assert_close

import mmops
import mmops.compat
from mmops._core import run
from mmops.compat import _hooks, extensions
from tests.compat.research_code import ATTENTION_IN_TORCH
from tests.export.models import randomised
from tests.ops.plain_dcn import packed, plain_dcnv3

pytestmark = pytest.mark.filterwarnings("error::mmops.compat.AdapterWarning")

exec(ATTENTION_IN_TORCH, _plain := {})
plain_attention = _plain["attend"]
SHAPES, STARTS = torch.tensor([[3, 4], [2, 1]]), torch.tensor([0, 12])
# Kernel, stride, padding and dilation as heights and widths; then groups, their channels and offset_scale.
GEOMETRY = 3, 1, 1, 2, 1, 0, 1, 1, 2, 3, 1.5
WINDOW = (3, 1), (1, 2), (1, 0), (1, 1), 2, 1.5


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """Return a function that writes a file of a project on the path. Afterwards, all is as before."""
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    monkeypatch.setattr(_hooks._WATCHER, "patches", list(_hooks._WATCHER.patches))
    monkeypatch.syspath_prepend(tmp_path)
    with mock.patch.dict(os.environ):
        mmops.compat.install("extensions")

    def write(name, text=""):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
        importlib.invalidate_caches()

    yield write
    for name in [name for name in sys.modules if name.startswith(("groundingdino", *extensions._MEMBERS))]:
        del sys.modules[name]


def draw(*shapes):
    return [torch.rand(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]


def attention_inputs():
    return draw((2, 14, 2, 3), (2, 5, 2, 2, 3, 2), (2, 5, 2, 2, 3))


def assert_same(forward, backward, expected, leaves):
    """Call the two as an autograd Function would. Backward must not run the forward kernel again."""
    upstream = torch.randn_like(expected).mT.contiguous().mT
    with torch.no_grad():
        assert_close(forward(), expected)
        with mock.patch.object(run, "forward", side_effect=AssertionError):
            assert_close(backward(upstream), list(torch.autograd.grad(expected, leaves, upstream)))


@pytest.mark.parametrize("name", ["MultiScaleDeformableAttention", "groundingdino._C"])
def test_deformable_detrs_extension(name, project):
    project("groundingdino/__init__.py")
    extension = importlib.import_module(name)
    leaves = value, locations, weights = attention_inputs()
    arguments = value, SHAPES, STARTS, locations, weights
    assert_same(
        lambda: extension.ms_deform_attn_forward(*arguments, 64),
        lambda upstream: extension.ms_deform_attn_backward(*arguments, upstream, 64),
        plain_attention(value, SHAPES, locations, weights),
        leaves,
    )


@pytest.mark.parametrize("remove_center", [(), (0,), (1,)], ids=["1.0", "1.1", "1.1 without the center"])
def test_dcnv3(remove_center):
    import DCNv3

    points = 3 - sum(remove_center)
    leaves = draw((1, 3, 4, 6), (1, 3, 2, 4 * points), (1, 3, 2, 2 * points))
    assert_same(
        lambda: DCNv3.dcnv3_forward(*leaves, *GEOMETRY, 256, *remove_center),
        lambda upstream: DCNv3.dcnv3_backward(*leaves, *GEOMETRY, upstream, 256, *remove_center),
        plain_dcnv3(*leaves, *WINDOW, any(remove_center)),
        leaves,
    )
    with pytest.raises(TypeError, match="then im2col_step, remove_center; got 10"):
        DCNv3.dcnv3_forward(*leaves, *GEOMETRY[1:])


@pytest.mark.parametrize("softmax", [False, True])
def test_dcnv4(softmax):
    from DCNv4 import ext
    from DCNv4.functions.dcnv4_func import DCNv4Function

    input, offset, mask = draw((1, 3, 4, 6), (1, 3, 2, 12), (1, 3, 2, 6))
    leaves = input, packed(offset, mask, 2).detach().requires_grad_()
    offset, mask = leaves[1][..., :18].unflatten(3, (2, 9)).split([6, 3], dim=4)
    expected = plain_dcnv3(
        input, offset.flatten(3), (mask.softmax(4) if softmax else mask).flatten(3), *WINDOW, 0
    )
    if not softmax:
        assert_close(DCNv4Function.apply(*leaves, *GEOMETRY, 256, 0), expected)
    assert_same(
        lambda: ext.dcnv4_forward(*leaves, *GEOMETRY, 256, 0, 8, 256, softmax),
        lambda upstream: ext.dcnv4_backward(*leaves, *GEOMETRY, 256, upstream, 0, 2, 128, softmax),
        expected,
        leaves,
    )


def test_the_attention_of_dcnv4():
    import DCNv4

    leaves = value, both = draw((2, 14, 2, 3), (2, 5, 2, 18))
    locations, weights = both[..., :12].view(2, 5, 2, 2, 3, 2), both[..., 12:].softmax(3).view(2, 5, 2, 2, 3)
    assert_same(
        lambda: DCNv4.FlashDeformAttnFunction.apply(value, SHAPES, STARTS, both, 64, 3),
        lambda grad: DCNv4.ext.flash_deform_attn_backward(value, SHAPES, STARTS, both, grad, 64, 3, 1, 256),
        plain_attention(value, SHAPES, locations, weights),
        leaves,
    )
    layer, twin = (
        randomised(DCNv4.FlashDeformAttn(8, 2, 4, 3)),
        mmops.ops.MultiScaleDeformableAttention(8, 4, 2, 3),
    )
    twin.eval().load_state_dict(layer.state_dict())
    query, points, maps = torch.rand(1, 5, 8), torch.rand(1, 5, 2, 4), torch.rand(1, 14, 8)
    expected = twin(
        query.transpose(0, 1), value=maps.transpose(0, 1), reference_points=points, spatial_shapes=SHAPES
    )
    assert_close(query + layer(query, points, maps, SHAPES, STARTS), expected.transpose(0, 1))


def test_a_real_extension_wins_and_a_mere_folder_does_not(project):
    project("DCNv3.py", "compiled = True")
    project("DCNv4/classification/train.py")
    import DCNv3
    import DCNv4.classification.train

    assert DCNv3.compiled and not hasattr(DCNv3, "dcnv3_forward")
    assert DCNv4.DCNv4 is DCNv4.modules.dcnv4.DCNv4 is mmops.ops.DCNv4


def test_a_checkout_of_dcnv4_gets_only_what_it_would_compile(project):
    project("DCNv4/__init__.py", "from DCNv4 import ext")
    import DCNv4

    assert callable(DCNv4.ext.dcnv4_forward) and not hasattr(DCNv4, "DCNv4")


def test_grounding_dino_gains_on_the_cpu_too(project):
    source = ATTENTION_IN_TORCH.replace("def attend(", "def multi_scale_deformable_attn_pytorch(")
    project("groundingdino/models/GroundingDINO/ms_deform_attn.py", "from groundingdino import _C" + source)
    from groundingdino.models.GroundingDINO.ms_deform_attn import multi_scale_deformable_attn_pytorch

    value, *samples = attention_inputs()
    expected = plain_attention(value, SHAPES, *samples)
    with mock.patch("torch.grid_sampler", side_effect=AssertionError):
        assert_close(multi_scale_deformable_attn_pytorch(value, SHAPES, *samples), expected)


def test_under_mmops_run_internimage_finds_the_extension_and_its_version(tmp_path):
    pytest.importorskip(
        "pkg_resources", reason="this setuptools has no pkg_resources, which InternImage needs"
    )
    (tmp_path / "train.py").write_text(
        "import sys, pkg_resources\n"
        "assert 'torch' not in sys.modules\n"
        "import DCNv3\n"
        "print(DCNv3.dcnv3_forward.__name__, float(pkg_resources.get_distribution('DCNv3').version))\n"
    )
    command = [sys.executable, "-m", "mmops", "run", "--with", "extensions", tmp_path / "train.py"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stdout.split() == ["dcnv3_forward", "1.1"], done.stderr
