import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from mmops.bench.onnx_peer import onnx_call
from mmops.bench.openvino_peer import openvino_call
from mmops.bench.workload import Call, Contest, Peer, Setup, workload
from mmops.ops.nms import batched_nms, nms
from mmops.testing import assert_close

_THRESHOLD = 0.5


def _boxes(setup: Setup, count: int) -> tuple[Tensor, Tensor]:
    """Boxes with sides of 20 to 220 pixels, centred in a 1,000 pixel field that grows with the scale."""
    count *= setup.scale
    centres, sides = torch.rand(count, 2) * 1000 * setup.scale**0.5, torch.empty(count, 2).uniform_(20, 220)
    scores = (torch.randperm(count) + 1) / count  # No ties, which the peers break each in its own way.
    return torch.cat([centres - sides / 2, centres + sides / 2], dim=1).to(setup.device), scores.to(
        setup.device
    )


def _runtimes(boxes: Tensor, scores: Tensor) -> dict[str, Peer]:
    """ONNX's operator, which takes a score for each class and box. It need not merge the classes."""
    options = {"most": [len(boxes)], "threshold": [_THRESHOLD], "least_score": [0.0]}
    inputs = {"boxes": boxes[None], "scores": scores[None]} | {k: torch.tensor(v) for k, v in options.items()}

    def peer(runtime: Callable[..., Call]) -> Peer:
        return Peer(
            lambda: runtime("NonMaxSuppression", inputs, torch.int64, constants=options),
            compare=lambda theirs, ours: assert_close(theirs[:, 2].sort().values, ours.sort().values),
        )

    return {"onnxruntime": peer(onnx_call), "openvino": peer(openvino_call)} if boxes.is_cpu else {}


def _opencv(boxes: Tensor, scores: Tensor) -> Peer:
    def prepare() -> Call:
        import cv2

        sized = torch.cat([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]], dim=1).double().numpy()
        suppress: Callable[..., object] = cv2.dnn.NMSBoxes  # Its stub does not know that it takes arrays.
        return functools.partial(suppress, sized, scores.numpy(), 0.0, _THRESHOLD)

    return Peer(prepare, compare=lambda theirs, ours: assert_close(torch.from_numpy(theirs).long(), ours))


def _one_class(setup: Setup, count: int) -> Contest:
    boxes, scores = _boxes(setup, count)

    def torchvision() -> Call:
        from torchvision.ops import nms

        return lambda: nms(boxes, scores, _THRESHOLD)

    peers = {"torchvision": Peer(torchvision), **_runtimes(boxes, scores[None])}
    if boxes.is_cpu:
        peers["opencv"] = _opencv(boxes, scores)
    return Contest(lambda: nms(boxes, scores, _THRESHOLD)[1], peers, inputs=[boxes, scores])


@workload("nms/100", cpu=1)
def hundred(setup: Setup) -> Contest:
    return _one_class(setup, 100)


@workload("nms/1000", cpu=3)
def thousand(setup: Setup) -> Contest:
    return _one_class(setup, 1000)


@workload("nms/10000", cpu=10, cuda=1.2, max_growth=20)
def ten_thousand(setup: Setup) -> Contest:
    return _one_class(setup, 10_000)


@workload("batched_nms/10000", cpu=2, cuda=1.2, max_growth=20)
def eighty_classes(setup: Setup) -> Contest:
    boxes, scores = _boxes(setup, 10_000)
    labels = torch.randint(80, (len(boxes),)).to(setup.device)

    def torchvision() -> Call:
        from torchvision.ops import batched_nms

        return lambda: batched_nms(boxes, scores, labels, _THRESHOLD)

    return Contest(
        lambda: batched_nms(boxes, scores, labels, {"iou_threshold": _THRESHOLD})[1],
        {"torchvision": Peer(torchvision), **_runtimes(boxes, one_hot(labels, 80).T * scores)},
        inputs=[boxes, scores, labels],
    )
