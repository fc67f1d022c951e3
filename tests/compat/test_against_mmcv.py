"""Names, signatures, checkpoints and results beside those of the Python wrappers that mmcv-lite ships."""

import importlib
import inspect
import pickle
import subprocess
import sys

import pytest
import torch

import mmops
from mmops.compat.mmcv.extension import FUNCTIONS
from mmops.compat.mmcv.names import SUBMODULES
from tests.compat import record_mmcv
from tests.export.test_copies import CASES, comparable

pytestmark = pytest.mark.usefixtures("installed")

ARGUMENTS = {name: arguments for name, (arguments, _) in CASES.items()} | {
    "PointsSampler": ([2, 2, 2], ["D-FPS", "F-FPS", "FS"], [9, 20, -1]),
    "SparseConv2d": (9, 4, (3, 1), (2, 1), (1, 0)),
    "SparseSequential": (),
}
# The migration guide says why these are missing.
LEFT_OUT = {
    "PointsSampler": {"fp16_enabled", "samplers"},
}


@pytest.fixture(scope="module")
def mmcv(tmp_path_factory, request):
    folder = tmp_path_factory.mktemp("mmcv")
    (folder / "arguments.pickle").write_bytes(pickle.dumps(ARGUMENTS))
    # Only those that are selected, since MMDetection does not import beside every mmcv-lite.
    tests = [each for each in request.session.items if each.originalname == "test_a_detector_loads_strictly"]
    command = [
        sys.executable,
        record_mmcv.__file__,
        folder,
        *(each.callspec.params["name"] for each in tests),
    ]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return torch.load(folder / "mmcv.pt")


def test_every_exported_name_imports_from_where_mmcv_has_it(mmcv):
    assert set(importlib.import_module("mmcv.ops").__all__) >= set(mmcv["exported"])
    assert set(mmcv["signatures"]) == {name for name in SUBMODULES if name.startswith("mmcv.ops")}
    for module, signatures in mmcv["signatures"].items():
        if module != "mmcv.ops.deprecated_wrappers":  # Its classes are exported under other names.
            assert set(SUBMODULES[module]) <= set(signatures), module


def test_whatever_a_submodule_defines_or_imports_is_there(mmcv):
    for module, names in mmcv["names"].items():
        served = importlib.import_module(module)
        assert [name for name in names if not hasattr(served, name)] == [], module
        for name in set(SUBMODULES[module]) & set(mmops.ops.__all__):
            assert getattr(served, name) is getattr(mmops.ops, name)


def test_a_module_has_the_attributes_of_mmcvs(mmcv):
    lacking = {}
    for name, recorded in mmcv["modules"].items():
        module = getattr(mmops.ops, name)(*ARGUMENTS[name])
        lacking[name] = {each for each in recorded["attributes"] if not hasattr(module, each)}
    assert {name: found for name, found in lacking.items() if found} == LEFT_OUT


def test_a_module_that_was_pickled_whole_prints_runs_and_saves(mmcv):
    pickles = {name: each["pickle"] for name, each in mmcv["modules"].items() if each["pickle"]}
    assert len(pickles) > 45
    for name, pickled in pickles.items():
        loaded, fresh = pickle.loads(pickled), getattr(mmops.ops, name)(*ARGUMENTS[name]).eval()
        assert type(loaded) is type(fresh) and name in repr(loaded)
        fresh.load_state_dict(loaded.state_dict())
        inputs = CASES[name][1](torch.randn(2, 9, 4, 4))
        if name == "PointsSampler":
            inputs = inputs[0], inputs[0].mT
        elif name == "SparseSequential":
            for each in (loaded, fresh):
                each.add(mmops.ops.SparseMaxPool2d(2))
        with mmops.use_backend("reference"):
            for each in (loaded, pickle.loads(pickle.dumps(loaded))):
                torch.testing.assert_close(comparable(each(*inputs)), comparable(fresh(*inputs)), msg=name)


def takes_the_arguments(ours, theirs):
    if not hasattr(ours, "apply") or issubclass(ours, torch.nn.Module):
        return record_mmcv.parameters(ours)[: len(theirs)] == theirs
    # An `apply` takes no keywords in mmcv, so the names do not matter.
    defaults = [default for _, default in record_mmcv.parameters(ours.apply)]
    pairs = zip(defaults, theirs, strict=False)
    return len(defaults) >= len(theirs) and all(default in (None, own) for own, (_, default) in pairs)


def test_every_public_name_is_real_and_has_the_arguments_of_mmcv(mmcv):
    """What mmops does not serve comes from mmcv-lite's own file, so its kernels must be there."""
    differing, compared = {}, set()
    for module, signatures in mmcv["signatures"].items():
        for name, theirs in signatures.items():
            if module == "mmcv.ops.deprecated_wrappers" or name.startswith("_"):
                continue
            ours = getattr(importlib.import_module(module), name)
            if name not in SUBMODULES[module]:
                assert set(mmcv["kernels"].get(f"{module}.{name}", ())) <= set(FUNCTIONS), name
            elif not takes_the_arguments(ours, theirs):
                differing[name] = theirs
            compared.add(name)
    # This one has two names for an argument, and so defaults where mmcv has none.
    attention = inspect.signature(mmops.ops.multi_scale_deformable_attn_pytorch)
    assert attention.bind(**dict(differing.pop("multi_scale_deformable_attn_pytorch")))
    assert differing == {}
    assert set(mmcv["exported"]) - compared == {"Conv2d", "ConvTranspose2d", "Linear", "MaxPool2d"}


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
