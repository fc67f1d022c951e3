"""For each private name given, import mmops as if torch had renamed it, use it, and print the name."""

import functools
import importlib
import multiprocessing
import sys

import pytest
import torch
from torch.autograd import forward_ad


def import_mmops_without(path):
    module, _, attributes = path.partition(":")
    *parents, name = attributes.split(".")
    if parents == ["TensorBase"]:  # A method of a C type can't be deleted.
        parents, name = [], "TensorBase"
    owner = functools.reduce(getattr, parents, importlib.import_module(module))
    value = getattr(owner, name)
    delattr(owner, name)
    try:
        return importlib.import_module("mmops")
    finally:
        setattr(owner, name, value)  # Torch's own code knows the new name.


def use(path):
    mmops = import_mmops_without(path)
    assert mmops._core.torch_private.PROBED[path] is None
    ones, rois = torch.ones(1, 1, 2, 2), torch.tensor([[0.0, 0, 0, 2, 2]])

    def loss(maps):
        return mmops.ops.roi_align(maps, rois, 1).square().sum() / 2

    with mmops.use_backend("reference"):
        assert loss(ones) == 0.5 and torch.func.grad(loss)(ones).unique().tolist() == [0.25]
        leaf = ones.clone().requires_grad_()
        with torch.autocast("cpu"):
            (gradient,) = torch.autograd.grad(loss(leaf), leaf, create_graph=True)
        assert torch.autograd.grad(gradient.sum(), leaf)[0].unique().tolist() == [0.25]
        assert mmops.ops.nms(rois[:, 1:], torch.ones(1), 0.5)[1].tolist() == [0]
        with forward_ad.dual_level(), pytest.raises(NotImplementedError):
            loss(forward_ad.make_dual(ones, ones))
    print(path, flush=True)


if __name__ == "__main__":
    torch.set_num_threads(1)
    # What torch imports on first use, once and not in every child.
    torch.func.jvp(torch.func.grad(torch.sin), (torch.ones(()),), (torch.ones(()),))
    for path in sys.argv[1:]:
        child = multiprocessing.get_context("fork").Process(target=use, args=(path,))
        child.start()
        child.join()
