"""Greedy NMS: by Cambricon's kernel, or from a bit matrix that the device computes and the host sweeps.

That kernel has no classes, and shifting each class's boxes apart would round their corners.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from mmops.backends.mlu import _vendor, backend
from mmops.backends.mlu._limits import CHUNK_ELEMENTS, DTYPES, spans, too_large

PANEL = 16384  # Boxes whose bits go to the host at once, as 32 MB.
_TEMPORARIES = 4  # Floats for each pair that is compared.
_MOST_RANKS = 2**24  # That float32 tells apart.


class _Boxes(NamedTuple):
    corners_and_area: Tensor  # (5, N)
    labels: Tensor | None  # (2, N), int32

    def pick(self, columns: Tensor) -> "_Boxes":
        labels = None if self.labels is None else self.labels.index_select(1, columns)
        return _Boxes(self.corners_and_area.index_select(1, columns), labels)


def _unsupported(boxes: Tensor, *_: Any) -> str | None:
    return too_large(**{"the table of boxes and areas": 5 * len(boxes)})


@backend.kernel("nms", dtypes=DTYPES, unsupported=_unsupported)
def nms(
    boxes: Tensor, scores: Tensor, iou_threshold: float, offset: int, score_threshold: float, max_num: int
) -> Tensor:
    if not _vendor.has_kernel("nms") or len(boxes) > _MOST_RANKS:
        return batched_nms(boxes, scores, None, iou_threshold, offset, score_threshold, max_num)
    order = _by_falling_score(scores, score_threshold)
    ranked = boxes.index_select(0, order)
    ranked[:, 2:] += offset
    # The closed kernel gets positive scores with no ties, and a point for each box that can overlap nothing.
    sound = ranked.isfinite().all(1) & (ranked[:, 2:] > ranked[:, :2]).all(1)
    ranks = torch.arange(len(order), 0, -1, dtype=boxes.dtype, device=boxes.device)
    kept = torch.ops.torchvision.nms(ranked.where(sound[:, None], 0), ranks, iou_threshold)
    return order.index_select(0, kept[: max_num if max_num > 0 else None].int()).long()


@backend.kernel("batched_nms", dtypes=DTYPES, unsupported=_unsupported)
def batched_nms(
    boxes: Tensor,
    scores: Tensor,
    idxs: Tensor | None,
    iou_threshold: float,
    offset: int,
    score_threshold: float,
    max_num: int,
) -> Tensor:
    sides = boxes[:, 2:] - boxes[:, :2] + offset
    # torch_mlu narrows int64 in many operations, so a label is compared as two int32 halves.
    labels = None if idxs is None else idxs[:, None].view(torch.int32).t().contiguous()
    table = _Boxes(torch.cat([boxes.t(), (sides[:, 0] * sides[:, 1])[None]]), labels)
    order = _by_falling_score(scores, score_threshold)
    kept, limit = order[:0], max_num if max_num > 0 else len(order)
    for part in spans(len(order), PANEL):
        panel = order[part]
        survivors = _survivors(_bits(table, kept, panel, iou_threshold, offset).cpu())
        kept = torch.cat([kept, panel.index_select(0, survivors.to(panel.device, non_blocking=True))])
        if len(kept) >= limit:
            break
    return kept[:limit].long()


def _by_falling_score(scores: Tensor, threshold: float) -> Tensor:
    """Return int32 indices. NaN goes first and -0 ties with 0, whatever the device's sort makes of them."""
    order = (scores.masked_fill(scores.isnan(), torch.inf) + 0.0).argsort(descending=True, stable=True).int()
    ranked = scores.index_select(0, order)
    if threshold > 0:
        return order[ranked > threshold]
    return order.index_select(0, ranked.isnan().float().argsort(descending=True, stable=True).int())


def _bits(table: _Boxes, kept: Tensor, panel: Tensor, iou_threshold: float, offset: int) -> Tensor:
    """Return rows of bytes with a bit for each box of the panel: those that the kept boxes overlap, and then
    those that each of its own does.
    """
    whole_bytes = torch.arange(-(-len(panel) // 8) * 8, dtype=torch.int32, device=panel.device)
    columns = table.pick(panel.index_select(0, whole_bytes.clamp(max=len(panel) - 1)))
    step = max(CHUNK_ELEMENTS // (_TEMPORARIES * len(whole_bytes)), 1)
    powers = torch.ones_like(whole_bytes[:8]).bitwise_left_shift(whole_bytes[:8])

    def overlaps(rows: Tensor) -> Tensor:
        return _overlap(table.pick(rows), columns, iou_threshold, offset)

    def packed(flags: Tensor) -> Tensor:
        return powers.where(flags.view(len(flags), -1, 8), 0).sum(2, dtype=torch.int32).to(torch.uint8)

    dropped = torch.zeros_like(whole_bytes, dtype=torch.bool)
    for part in spans(len(kept), step):
        dropped |= overlaps(kept[part]).any(0)
    return torch.cat(
        [packed(dropped[None]), *(packed(overlaps(panel[part])) for part in spans(len(panel), step))]
    )


def _overlap(rows: _Boxes, columns: _Boxes, iou_threshold: float, offset: int) -> Tensor:
    a, b = rows.corners_and_area[:, :, None], columns.corners_and_area[:, None, :]
    sides = a[2:4].minimum(b[2:4]).sub_(a[:2].maximum(b[:2])).add_(offset).clamp_(min=0)
    shared = sides[0] * sides[1]
    over = shared.div_((a[4] + b[4]).sub_(shared)) > iou_threshold
    if rows.labels is None or columns.labels is None:
        return over
    return over & (rows.labels[:, :, None] == columns.labels[:, None, :]).all(0)


def _survivors(bits: Tensor) -> Tensor:
    """Sweep a panel on the host, with a row of bits as one Python integer."""
    first, *rows = bits.numpy()
    dropped, survivors = int.from_bytes(first.tobytes(), "little"), []
    for box, row in enumerate(rows):
        if not dropped >> box & 1:
            survivors.append(box)
            dropped |= int.from_bytes(row.tobytes(), "little")
    return torch.tensor(survivors, dtype=torch.int32, device=bits.device)
