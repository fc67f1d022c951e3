import torch

from mmops.bench.workload import Call, Contest, Peer, Setup, training, workload
from mmops.ops.focal_loss import sigmoid_focal_loss

_CLASSES = 80


@workload("sigmoid_focal_loss/train", cpu=6, max_growth=12)
def train(setup: Setup) -> Contest:
    """Unreduced, as MMDetection calls it. The peer gets its one-hot labels for free."""
    rows = 100_000 * setup.scale
    logits = torch.randn(rows, _CLASSES).to(setup.device).requires_grad_()
    labels, upstream = torch.randint(_CLASSES + 1, (rows,)).to(setup.device), torch.randn_like(logits)

    def torchvision() -> Call:
        from torchvision.ops import sigmoid_focal_loss

        one_hot = (labels[:, None] == torch.arange(_CLASSES, device=setup.device)).float()
        return training(lambda: sigmoid_focal_loss(logits, one_hot), [logits], upstream)

    return Contest(
        training(lambda: sigmoid_focal_loss(logits, labels, reduction="none"), [logits], upstream),
        {"torchvision": Peer(torchvision)},
        inputs=[logits, labels, upstream],
        limit=("two copies", lambda: (logits.detach().clone(), upstream.clone())),
    )
