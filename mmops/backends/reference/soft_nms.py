import torch
from torch import Tensor

from mmops.backends.reference import backend
from mmops.backends.reference._boxes.upright import iou
from mmops.backends.reference._chunks import chunks

_BLOCK = 128


@backend.kernel("soft_nms")
def soft_nms(
    boxes: Tensor,
    scores: Tensor,
    idxs: Tensor | None,
    iou_threshold: float,
    sigma: float,
    min_score: float,
    method: str,
    offset: int,
    max_num: int,
) -> tuple[Tensor, Tensor]:
    """Scores only fall, so a box that no better live box would lower is settled. A round takes many."""
    dtype = torch.promote_types(boxes.dtype, scores.dtype)
    boxes, lowered = boxes.to(dtype), scores.to(dtype, copy=True)

    def factors(a: Tensor, b: Tensor) -> Tensor:
        overlap = iou(boxes[a, None], boxes[b], offset)
        if method == "gaussian":
            acts, factor = overlap > 0, (-overlap * overlap / sigma).exp()
        else:
            acts, factor = overlap >= iou_threshold, 1 - overlap if method == "linear" else overlap * 0
        return torch.where(acts if idxs is None else acts & (idxs[a, None] == idxs[b]), factor, 1)

    live = (lowered >= min_score).nonzero().squeeze(1)
    settled = [live[:0] if len(live) else lowered.argmax()[None]]
    while len(live):
        best = _by_score(live, lowered)[:_BLOCK]
        winners = best[~(factors(best, best) < 1).triu(1).any(0)]
        settled.append(winners)
        live = live[~torch.isin(live, winners)]
        for part in chunks(len(live), len(winners)):
            factor = factors(winners, live[part]).prod(0)
            lowered[live[part]] = torch.where(factor > 0, lowered[live[part]] * factor, 0)
        live = live[lowered[live] >= min_score]
    kept = _by_score(torch.cat(settled).sort().values, lowered)
    kept = kept[:max_num] if max_num > 0 else kept
    return kept, lowered[kept].to(scores.dtype)


def _by_score(indices: Tensor, scores: Tensor) -> Tensor:
    return indices[scores[indices].argsort(descending=True, stable=True)]
