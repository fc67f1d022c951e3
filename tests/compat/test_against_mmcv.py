"""Names, signatures, checkpoints and results beside those of the Python wrappers that mmcv-lite ships."""

import importlib
import inspect
import subprocess
import sys

import pytest
import torch

import mmops
from mmops.compat.mmcv.names import SUBMODULES
from tests.compat import record_mmcv

pytestmark = pytest.mark.usefixtures("installed")


@pytest.fixture(scope="module")
def mmcv(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mmcv")
    done = subprocess.run([sys.executable, record_mmcv.__file__, folder], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return torch.load(folder / "mmcv.pt")


def test_every_exported_name_imports_from_where_mmcv_has_it(mmcv):
    assert set(importlib.import_module("mmcv.ops").__all__) >= set(mmcv["exported"])
    assert set(mmcv["signatures"]) == {name for name in SUBMODULES if name.startswith("mmcv.ops")}
    for module, signatures in mmcv["signatures"].items():
        if module != "mmcv.ops.deprecated_wrappers":  # Its classes are exported under other names.
            assert set(SUBMODULES[module]) <= set(signatures), module


def test_arguments_have_the_names_order_and_defaults_of_mmcv(mmcv):
    signatures = {name: found for module in mmcv["signatures"].values() for name, found in module.items()}
    # Its `apply` takes no keywords in mmcv, so only the order matters, and the detectors test that.
    del signatures["MultiScaleDeformableAttnFunction"]
    # This one has two names for an argument, and so defaults where mmcv has none.
    attention = inspect.signature(mmops.ops.multi_scale_deformable_attn_pytorch)
    assert attention.bind(**dict(signatures.pop("multi_scale_deformable_attn_pytorch")))
    shared = set(signatures) & set(mmops.ops.__all__)
    assert len(shared) > 50
    for name in shared:
        ours = record_mmcv.parameters(getattr(mmops.ops, name))
        assert ours[: len(signatures[name])] == signatures[name], name


@pytest.mark.parametrize("index", range(len(record_mmcv.LAYERS)), ids=[row[1] for row in record_mmcv.LAYERS])
def test_a_layer_loads_strictly_and_gives_the_same_result(mmcv, index):
    submodule, name, options, _ = record_mmcv.LAYERS[index]
    recorded = mmcv["layers"][index]
    layer = getattr(importlib.import_module(f"mmcv.ops.{submodule}"), name)(**options).eval()
    layer.load_state_dict(recorded["state"], strict=True)
    # An optimizer's saved state is matched to parameters by their order.
    assert list(layer.state_dict()) == list(recorded["state"])
    torch.testing.assert_close(dict(layer.state_dict()), dict(recorded["state"]), rtol=0, atol=0)
    if recorded["output"] is not None:
        torch.testing.assert_close(layer(*recorded["inputs"]), recorded["output"])


@pytest.mark.parametrize("name", record_mmcv.DETECTORS, ids=lambda name: name.split("/")[0])
def test_a_detector_loads_strictly(mmcv, name):
    model = record_mmcv.detector_without_weights(name)
    model.load_state_dict(mmcv["detectors"][name], strict=True)
    assert list(model.state_dict()) == list(mmcv["detectors"][name])
