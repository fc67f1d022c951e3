import torch

from mmops.bench.workload import Call, Contest, Peer, Setup, workload
from mmops.bench.workloads import _rois
from mmops.ops.roi_pool import roi_pool


@workload("roi_pool/forward", cpu=25, max_growth=12)
def forward(setup: Setup) -> Contest:
    input, rois = _rois.map_and_rois(setup)

    def torchvision() -> Call:
        from torchvision.ops import roi_pool

        return lambda: roi_pool(input, rois, _rois.SIZE, _rois.SCALE)

    def on_rounded_rois() -> torch.Tensor:
        """torchvision rounds the corners. It also adds the start after `ceil`, so pool each crop alone."""
        corners = (rois[:, 1:] * _rois.SCALE + 0.5).floor().long().tolist()
        pooled = []
        for image, (x1, y1, x2, y2) in zip(rois[:, 0].long().tolist(), corners, strict=True):
            crop = input[image : image + 1, :, y1:, x1:][..., : y2 - y1 + 2, : x2 - x1 + 2]
            pooled.append(roi_pool(crop, rois.new_tensor([[0, 0, 0, x2 - x1, y2 - y1]]), _rois.SIZE))
        return torch.cat(pooled)

    return Contest(
        lambda: roi_pool(input, rois, _rois.SIZE, _rois.SCALE),
        {"torchvision": Peer(torchvision, on_rounded_rois)},
        inputs=[input, rois],
        limit=_rois.copy_of_the_same_bytes(input, rois),
    )
