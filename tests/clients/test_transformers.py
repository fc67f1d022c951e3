"""Transformers' models give their own outputs and gradients on mmops."""

import contextlib
import copy
import os
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers
from torch.utils._pytree import tree_leaves

import mmops.compat
from mmops._core import run
from mmops.compat import _attention
from tests import test_docs
from tests.clients.transformers_models import OPTIONS, build

MODELS = Path(transformers.__file__).with_name("models")
DEVICES = ["cpu", *["cuda"] * torch.cuda.is_available()]
pytestmark = pytest.mark.filterwarnings("error::mmops.compat.AdapterWarning")


@pytest.fixture(scope="module", autouse=True)
def installed():
    with mock.patch.dict(os.environ):
        mmops.compat.install("Transformers")


def stock():
    """With no device left to mmops, every call goes on to Transformers' own code."""
    return mock.patch.object(_attention, "_DEVICE_TYPES", ())


@contextlib.contextmanager
def counting_kernels():
    with mock.patch.object(run, "forward", wraps=run.forward) as spy:
        yield spy


def build_on(device, name, dtype=torch.float32, **options):
    if not (MODELS / name).exists():
        pytest.skip(f"Transformers {transformers.__version__} has no {name}")
    model, inputs = build(name, **options)
    moved = {
        key: each.to(device, dtype if each.is_floating_point() else None) for key, each in inputs.items()
    }
    return model.to(device, dtype), moved


def step(model, inputs):
    """Return the outputs, and by name the parameters' gradients for a random projection of them."""
    outputs = [each for each in tree_leaves(model(**inputs)) if torch.is_tensor(each) and each.requires_grad]
    generator = torch.Generator().manual_seed(0)
    upstream = [torch.randn(each.shape, generator=generator).to(each) for each in outputs]
    parameters = {name: each for name, each in model.named_parameters() if each.requires_grad}
    gradients = torch.autograd.grad(outputs, [*parameters.values()], upstream, materialize_grads=True)
    return outputs, dict(zip(parameters, gradients, strict=True))


def assert_agree(actual, expected, tolerance=1e-4):
    torch.testing.assert_close(actual[0], expected[0], rtol=tolerance, atol=tolerance)
    # All gradients as one vector, since some are 0 but for rounding; then the attention's own.
    for part in ("", "sampling_offsets", "attention_weights"):
        ours, theirs = (
            torch.cat([each.flatten() for name, each in grads.items() if part in name])
            for _, grads in (actual, expected)
        )
        assert (ours - theirs).norm() <= tolerance * theirs.norm() and theirs.norm() > 0, part


def test_no_model_with_deformable_attention_is_left_out():
    sources = {path.parent.name: path.read_text(encoding="utf-8") for path in MODELS.glob("*/modeling_*.py")}
    assert {name for name, text in sources.items() if re.search("sampling_offsets", text)} <= set(OPTIONS)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", OPTIONS)
def test_outputs_and_gradients_are_the_stock_ones(name, device):
    model, inputs = build_on(device, name)
    with stock(), counting_kernels() as kernels, torch.backends.cudnn.flags(allow_tf32=False):
        expected = step(copy.deepcopy(model), inputs)  # OmDet-Turbo keeps its text's graph.
    assert kernels.call_count == 0
    with counting_kernels() as kernels, torch.backends.cudnn.flags(allow_tf32=False):
        assert_agree(step(model, inputs), expected)
    assert kernels.call_count == sum(hasattr(each, "sampling_offsets") for each in model.modules()) > 0


@pytest.mark.parametrize("name", ["rt_detr_v2", "d_fine"])
def test_the_discrete_mode_keeps_the_stock_code(name):
    model, inputs = build_on("cpu", name, decoder_method="discrete")
    with counting_kernels() as kernels:
        assert model(**inputs).last_hidden_state.isfinite().all()
    assert kernels.call_count == 0


def attention_layer(name, device):
    """Return a model's first layer of deformable attention, and the arguments that the model gives it."""
    model, inputs = build_on(device, name)
    layer, calls = next(each for each in model.modules() if hasattr(each, "sampling_offsets")), []
    hook = layer.register_forward_pre_hook(lambda _, *call: calls.append(call), with_kwargs=True)
    with torch.no_grad():
        model(**inputs)
    hook.remove()
    args, kwargs = calls[0]
    return layer, dict(zip(["hidden_states"], args, strict=False), **kwargs)


each_definition = pytest.mark.parametrize("name", ["deformable_detr", "mask2former", "d_fine"])


@pytest.mark.parametrize("device", DEVICES)
@each_definition
def test_under_autocast(name, device):
    layer, inputs = attention_layer(name, device)
    with torch.autocast(device, torch.bfloat16):
        with stock():
            expected = step(layer, inputs)
        assert_agree(step(layer, inputs), expected, tolerance=2e-2)


@pytest.mark.parametrize("device", DEVICES)
@each_definition
def test_a_compiled_layer_holds_the_op(name, device):
    layer, inputs = attention_layer(name, device)
    graphs = []

    def backend(graph, examples):
        graphs.append(graph.code)
        return torch._dynamo.lookup_backend("aot_eager")(graph, examples)

    with stock():
        expected = step(layer, inputs)
    assert_agree(step(torch.compile(layer, backend=backend, fullgraph=True), inputs), expected)
    assert "mmops.multi_scale_deform_attn" in graphs[0] and "grid_sample" not in graphs[0]


def test_an_exported_layer_needs_no_mmops():
    layer, inputs = attention_layer("deformable_detr", "cpu")
    code = torch.export.export(layer, (), inputs).graph_module.code
    assert "grid_sampler" in code and "mmops" not in code


def test_the_examples_in_the_docs(tmp_path):
    test_docs.test_the_examples_of_a_page_run_as_one_script(test_docs.ROOT / "docs/adapters.md", tmp_path)


LOADS_FIRST = """
import multiprocessing, pickle, sys
import torch, mmops.compat
from tests.clients.transformers_models import build

def report(model, inputs):
    with torch.profiler.profile() as profile:
        model(**inputs)
    print(any("grid_sampler" in event.name for event in profile.events()), flush=True)

if __name__ == "__main__":
    models = [build("deformable_detr"), build("d_fine")]
    report(*models[1])
    mmops.compat.install("transformers")
    mmops.compat.install("transformers")
    assert not [name for name in sys.modules if "mask2former.modeling" in name or "backends.cpu." in name]
    for model in models:
        report(*model)
    worker = multiprocessing.get_context("spawn").Process(target=report, args=models[1])
    worker.start()
    worker.join()
"""


def test_it_reaches_models_that_are_loaded_and_a_spawned_worker(tmp_path):
    (tmp_path / "script.py").write_text(LOADS_FIRST)
    path = os.pathsep.join([str(Path(__file__).parents[2]), *filter(None, [os.environ.get("PYTHONPATH")])])
    environment = os.environ | {"PYTHONPATH": path, "HF_HUB_OFFLINE": "1"}
    done = subprocess.run(
        [sys.executable, tmp_path / "script.py"], env=environment, capture_output=True, text=True
    )
    assert done.stdout.split() == ["True", "False", "False", "False"], done.stderr
