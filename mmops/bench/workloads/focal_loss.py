import torch
from torch import Tensor
from torch.nn.functional import softplus

from mmops.bench.workload import Call, Contest, Peer, Setup, training, workload
from mmops.bench.workloads._peers import compiled
from mmops.ops.focal_loss import sigmoid_focal_loss

_CLASSES = 80


def _composition(logits: Tensor, labels: Tensor) -> Tensor:
    is_label = labels[:, None] == torch.arange(_CLASSES, device=labels.device)
    wrong = torch.where(is_label, -logits, logits)
    return torch.where(is_label, 0.25, 0.75) * wrong.sigmoid().square() * softplus(wrong)


@workload("sigmoid_focal_loss/train", cpu=4, max_growth=12)
def train(setup: Setup) -> Contest:
    """Unreduced, as MMDetection calls it. torchvision gets its one-hot labels for free."""
    rows = 100_000 * setup.scale
    logits = torch.randn(rows, _CLASSES).to(setup.device).requires_grad_()
    labels, upstream = torch.randint(_CLASSES + 1, (rows,)).to(setup.device), torch.randn_like(logits)

    def torchvision() -> Call:
        from torchvision.ops import sigmoid_focal_loss

        one_hot = (labels[:, None] == torch.arange(_CLASSES, device=setup.device)).float()
        return training(lambda: sigmoid_focal_loss(logits, one_hot), [logits], upstream)

    def fused() -> Call:
        """Comparing the labels inside the graph is quicker than reading a one-hot tensor."""
        function = compiled(_composition)
        return training(lambda: function(logits, labels), [logits], upstream)

    return Contest(
        training(lambda: sigmoid_focal_loss(logits, labels, reduction="none"), [logits], upstream),
        {"torchvision": Peer(torchvision), "torch.compile": Peer(fused)},
        inputs=[logits, labels, upstream],
        limit=("two copies", lambda: (logits.detach().clone(), upstream.clone())),
    )
