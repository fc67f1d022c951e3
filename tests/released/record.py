"""Store what a user of the importable mmops might, as `python record.py FILE`. Run it once for a release."""

import functools
import io
import sys

import torch

import mmops
from mmops import ops


class Proposals(torch.nn.Module):
    def forward(self, maps, rois, scores):
        return ops.roi_align(maps, rois[ops.soft_nms(rois[:, 1:], scores)[1]], 2)


def calls():
    maps, rois = torch.randn(1, 4, 4, 5), torch.tensor([[0, 0.3, 0.6, 4, 3], [0, 1, 1, 3.5, 2]])
    logits, labels = torch.randn(2, 3), torch.tensor([2, 0])
    moves, weights = torch.randn(1, 2, 4, 5), torch.rand(1, 1, 4, 5)
    image = mmops.layout.LayoutTensor(torch.rand(2, 3, 1), "HWC")
    for layer in (
        ops.RoIAlign(2, pool_mode="max"),
        ops.RoIPool(2),
        ops.SimpleRoIAlign(2, 1.0),
        ops.DeformRoIPool(2),
        ops.DeformRoIPoolPack(2, 4, 3),
        ops.ModulatedDeformRoIPoolPack(2, 4, 3),
    ):
        yield layer, (maps, rois)
    for layer in (
        ops.DeformConv2dPack(4, 2, 1),
        ops.ModulatedDeformConv2dPack(4, 2, 1),
        ops.SAConv2d(4, 2, 3, padding=1),
        ops.MaskedConv2d(4, 2, 1),
        ops.CARAFEPack(4, 2, up_kernel=3, compressed_channels=1),
        ops.CornerPool("left"),
        ops.SyncBatchNorm(4),
        mmops.parallel.DataParallel(ops.CornerPool("top"), ["cpu"]),
    ):
        yield layer, (maps,)
    for cell in (ops.SumCell(4, 2), ops.ConcatCell(4, 2), ops.GlobalPoolingCell(4, 2)):
        yield cell, (maps, maps)
    yield ops.RoIAlignRotated(2, 1.0), (maps, torch.tensor([[0, 2, 2, 3, 2, 0.7]]))
    yield ops.DeformConv2d(4, 2, 1), (maps, moves)
    yield ops.ModulatedDeformConv2d(4, 2, 1), (maps, moves, weights)
    yield ops.CARAFE(1, 1, 1), (maps, weights)
    yield ops.CARAFENaive(1, 1, 1), (maps, weights)
    yield ops.CrissCrossAttention(8), (maps.repeat(1, 2, 1, 1),)
    yield ops.PSAMask("collect", (1, 1)), (weights,)
    yield ops.SigmoidFocalLoss(2.0, 0.25), (logits, labels)
    yield ops.SoftmaxFocalLoss(2.0, 0.25), (logits, labels)
    levels = torch.rand(4, 1, 1, 2).transpose(0, 1), torch.tensor([[2, 2]]), torch.tensor([0])
    yield ops.MultiScaleDeformableAttention(4, 1, 1, 1), (torch.randn(4, 1, 4), *[None] * 5, *levels)
    yield functools.partial(mmops.convert, layout="CHW"), (image,)
    yield functools.partial(ops.flip, horizontal=True), (mmops.layout.Batch([image, image]),)


def record(path):
    torch.manual_seed(1)
    answered = []
    with torch.no_grad():
        for function, args in calls():
            for parameter in function.eval().parameters() if isinstance(function, torch.nn.Module) else ():
                parameter.uniform_(-0.5, 0.5)
            answered.append((function, args, function(*args)))
    example = (*answered[0][1], torch.tensor([0.2, 0.9]))
    program, file = torch.export.export(Proposals(), example), io.BytesIO()
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # It has the paths of the machine that recorded.
    torch.export.save(program, file)
    torch.save(
        {
            "calls": answered,
            "names": {name: getattr(mmops, name) for name in mmops.__all__ if callable(getattr(mmops, name))},
            "explanation": mmops.explain("roi_align", *answered[0][1], 2),
            "declarations": [mmops.feature("x", "NC", grad=True), mmops.Output("N", like="x")],
            "container": mmops.parallel.DataContainer(torch.ones(2), stack=True),
            "program": (bytearray(file.getvalue()), example, Proposals()(*example)),
        },
        path,
    )


if __name__ == "__main__":
    record(sys.argv[1])
