"""A Transformers that is not as the adapter expects keeps its own code. tests/clients has the real one."""

import types

import pytest
import torch

from mmops.compat import AdapterWarning, _hooks
from mmops.compat.transformers import _patch
from tests.compat.research_code import ATTENTION_IN_TORCH

SOURCE = ATTENTION_IN_TORCH.replace("def attend(", "def multi_scale_deformable_attention(")
SOURCE += "class NewMultiscaleDeformableAttention: pass\n"


def modeling(source):
    module = types.ModuleType("transformers.models.new.modeling_new")
    exec(source, vars(module))
    return module


def test_a_model_that_is_new_is_served_and_building_on_meta_does_no_harm():
    module, state = modeling(SOURCE), torch.get_rng_state()
    stock = module.multi_scale_deformable_attention
    with torch.device("meta"):
        _patch(module)
    assert module.multi_scale_deformable_attention.__wrapped__ is stock
    assert torch.equal(torch.get_rng_state(), state)
    arguments = torch.rand(1, 6, 2, 3), [(2, 3)], torch.rand(1, 4, 2, 1, 5, 2), torch.rand(1, 4, 2, 1, 5)
    torch.testing.assert_close(module.multi_scale_deformable_attention(*arguments), stock(*arguments))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("align_corners=False", "align_corners=True", "gives other numbers"),
        ("attention_weights):", "attention_weights, mask=None):", "takes .*'mask'"),
        ("def multi_scale_deformable_attention", "def sample", "NewMultiscaleDeformableAttention is there"),
        (
            "class New",
            "class MultiScaleDeformableAttention:\n    def forward(self): pass\nclass New",
            "takes",
        ),
    ],
)
def test_a_changed_model_warns_and_stays_as_it_was(old, new, message):
    module = modeling(SOURCE.replace(old, new))
    before = dict(vars(module))
    with pytest.warns(AdapterWarning, match=message):
        _hooks._apply(_patch, module)
    assert vars(module) == before
