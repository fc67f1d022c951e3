import torch
from torch import Tensor

from mmops.bench.onnx_peer import onnx_call
from mmops.bench.workload import Call, Contest, Peer, Setup, workload
from mmops.ops.nms import batched_nms, nms

_THRESHOLD = 0.5


def _boxes(setup: Setup, count: int) -> tuple[Tensor, Tensor]:
    """Boxes with sides of 20 to 220 pixels, centred in a 1,000 pixel field that grows with the scale."""
    count *= setup.scale
    centres, sides = torch.rand(count, 2) * 1000 * setup.scale**0.5, torch.empty(count, 2).uniform_(20, 220)
    scores = (torch.randperm(count) + 1) / count  # No ties, which the peers break each in its own way.
    return torch.cat([centres - sides / 2, centres + sides / 2], dim=1).to(setup.device), scores.to(
        setup.device
    )


def _one_class(setup: Setup, count: int) -> Contest:
    boxes, scores = _boxes(setup, count)

    def torchvision() -> Call:
        from torchvision.ops import nms

        return lambda: nms(boxes, scores, _THRESHOLD)

    def onnx_runtime() -> Call:
        options = {"most": torch.tensor([len(boxes)]), "threshold": torch.tensor([_THRESHOLD])}
        call = onnx_call(
            "NonMaxSuppression", {"boxes": boxes[None], "scores": scores[None, None], **options}, torch.int64
        )
        return lambda: call()[:, 2]

    peers = {"torchvision": Peer(torchvision)} | ({"onnxruntime": Peer(onnx_runtime)} if boxes.is_cpu else {})
    return Contest(lambda: nms(boxes, scores, _THRESHOLD)[1], peers, inputs=[boxes, scores])


@workload("nms/1000", cpu=5)
def thousand(setup: Setup) -> Contest:
    return _one_class(setup, 1000)


@workload("nms/10000", cpu=12, cuda=1.2, max_growth=20)
def ten_thousand(setup: Setup) -> Contest:
    return _one_class(setup, 10_000)


@workload("batched_nms/10000", cpu=5, cuda=1.2, max_growth=20)
def eighty_classes(setup: Setup) -> Contest:
    boxes, scores = _boxes(setup, 10_000)
    labels = torch.randint(80, (len(boxes),)).to(setup.device)

    def torchvision() -> Call:
        from torchvision.ops import batched_nms

        return lambda: batched_nms(boxes, scores, labels, _THRESHOLD)

    return Contest(
        lambda: batched_nms(boxes, scores, labels, {"iou_threshold": _THRESHOLD})[1],
        {"torchvision": Peer(torchvision)},
        inputs=[boxes, scores, labels],
    )
