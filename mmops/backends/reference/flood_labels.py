import torch
import torch.nn.functional as F
from torch import Tensor

from mmops.backends.reference import backend


@backend.kernel("flood_labels")
def flood_labels(
    labels: Tensor, seeds: Tensor, embedding: Tensor | None, centres: Tensor | None, radius: float
) -> Tensor:
    """Advance the whole front at once. As in a queue, a pixel goes to the earliest seed that reaches it."""
    none = labels.numel()
    label_of_seed = F.pad(labels.flatten(), (0, 1))
    places = torch.arange(none, device=labels.device).view(labels.shape)
    front, grown = places.where((labels > 0) & (seeds != 0), none), labels.clone()
    while (front < none).any():
        padded = F.pad(front, (1, 1, 1, 1), value=none)
        offers = torch.stack([padded[:-2, 1:-1], padded[2:, 1:-1], padded[1:-1, :-2], padded[1:-1, 2:]])
        if embedding is not None and centres is not None:
            offered = label_of_seed[offers].long()
            distances = (embedding - centres[offered.clamp(max=len(centres) - 1)]).square().sum(3)
            offers = offers.where((offered < len(centres)) & (distances < radius * radius), none)
        front = offers.amin(0).where(grown == 0, none)
        grown += label_of_seed[front]
    return grown
