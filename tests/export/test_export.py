import io

import pytest
import torch
from torch.export import Dim

from mmops.testing import assert_close
from tests.export.models import MODELS, Pooling, outputs_and_gradients, randomised

DYNAMIC = getattr(Dim, "DYNAMIC", Dim.AUTO)  # Torch 2.5 has only the latter.


def reloaded(program):
    file = io.BytesIO()
    torch.export.save(program, file)
    file.seek(0)
    return torch.export.load(file)


def export(model, **options):
    shapes = [dict.fromkeys(axes, DYNAMIC) for axes in model.dynamic]
    return torch.export.export(model, model.inputs(17), dynamic_shapes=shapes, **options)


@pytest.mark.parametrize("kind", MODELS)
def test_a_saved_program_gives_eagers_outputs_and_gradients_at_other_sizes(kind):
    model = randomised(kind())
    loaded = reloaded(export(model)).module()
    assert dict(loaded.named_parameters()).keys() == dict(model.named_parameters()).keys()
    for count in (30, 2, 1, 0):
        inputs = kind.inputs(count)
        assert_close(outputs_and_gradients(loaded, inputs), outputs_and_gradients(model, inputs))


def test_strict_export_and_decomposition_keep_the_ops_whole():
    model = randomised(Pooling())
    program = export(model, strict=True).run_decompositions()
    targets = {node.target for node in program.graph.nodes}
    assert {torch.ops.mmops.roi_align.default, torch.ops.mmops.deform_roi_pool.default} <= targets
    inputs = Pooling.inputs(5)
    assert_close(program.module()(*inputs), model(*inputs))
