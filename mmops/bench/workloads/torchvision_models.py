"""torchvision's own detector, with the `torchvision` adapter and without."""

from typing import Any

import torch

from mmops.bench.workload import Contest, Peer, Setup, workload
from mmops.compat.torchvision.takeover import taken_over
from mmops.testing import assert_close

# Untrained, the model scores all 91 classes alike, below its threshold. Sharpened, some boxes pass.
_SHARPNESS = 3


def _same_detections(theirs: Any, ours: Any) -> None:
    """Random weights give many nearly equal scores, which a rounding may reorder."""
    assert_close(theirs[0]["scores"], ours[0]["scores"])
    distances = torch.cdist(theirs[0]["boxes"], ours[0]["boxes"], p=float("inf"))
    assert (distances.amin(1) < 0.01).sum() >= len(distances) - 1, "the boxes differ"


@workload("torchvision/mask_rcnn", model_of="torchvision", cpu=1.1)
def with_its_defaults(setup: Setup) -> Contest:
    """The model enlarges the image to 800x1066."""
    return _mask_rcnn()


@workload("torchvision/mask_rcnn_480", model_of="torchvision", cpu=1.1)
def at_the_size_of_the_image(setup: Setup) -> Contest:
    return _mask_rcnn(min_size=480)


def _mask_rcnn(**options: int) -> Contest:
    """R-50 FPN with random weights, on a 480x640 image: 1,000 proposals and 100 masks."""
    import torchvision

    model = torchvision.models.detection.maskrcnn_resnet50_fpn(weights=None, weights_backbone=None, **options)
    images = [torch.rand(3, 480, 640)]
    # Statistics from the image keep the features at the scale of a trained model's.
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
    with torch.no_grad():
        model.backbone(model.transform(images)[0].tensors)
        model.roi_heads.box_predictor.cls_score.weight.mul_(_SHARPNESS)
    model.eval()

    @torch.inference_mode()
    def stock() -> Any:
        return model(images)

    def adapted() -> Any:
        with taken_over(torchvision.ops):
            return stock()

    return Contest(adapted, {"torchvision": Peer(lambda: stock)}, compare=_same_detections)
