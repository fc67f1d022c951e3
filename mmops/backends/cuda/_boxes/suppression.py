"""Greedy suppression on the device, for any kind of box.

The boxes are sorted by score and taken a panel at a time, with two launches for each. The first compares,
in parallel, the panel's boxes with each other and with those kept so far. The second is one program that
sweeps through the panel, 64 boxes a step. So the bit matrix is never larger than one panel's, 2 MB, and a
box that is suppressed costs later panels nothing.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mmops.backends.cuda._boxes.pairs import WORK_TYPES
from mmops.backends.cuda._runtime.arithmetic import scalar_like
from mmops.backends.cuda._runtime.launch import NO_SPILLS, blocks, kernel
from mmops.backends.cuda._runtime.tile_sizes import TILE_SIZES

WORD = tl.constexpr(64)  # Boxes whose bits share an int64.


def suppress(
    boxes: Tensor,
    scores: Tensor,
    labels: Tensor | None,
    measure: triton.JITFunction,
    work: torch.dtype,
    tile: str,
    iou_threshold: float,
    option: int = 0,
    score_threshold: float = 0.0,
    max_num: int = -1,
) -> Tensor:
    """Return the indices of the boxes that no kept box with the same label suppresses, by falling score.

    Args:
        boxes: Whatever `measure` reads, in the order of `scores`.
        measure: With `work` and `option`, as for `measure_pairs`.
        tile: The row of `TILE_SIZES` that says how many earlier boxes a thread compares at once.
        score_threshold: If positive, only boxes with a greater score take part.
        max_num: If positive, the work stops once so many are kept.
    """
    (pairs, _, warps), (panel_words, _, sweep_warps) = TILE_SIZES[tile], TILE_SIZES["nms_sweep"]
    count, word = scores.shape[0], WORD.value
    panel, limit = panel_words * word, min(max_num, count) if max_num > 0 else count
    order = scores.argsort(descending=True, stable=True)
    state = order.new_zeros(2 * count + blocks(count, panel) + 1)
    bits = order.new_empty(min(count, panel) * panel_words)
    test = (boxes, labels, iou_threshold, option, measure, WORK_TYPES[work], min(pairs, word))
    for start in range(0, count, panel):
        size = min(count - start, panel)
        words, common = blocks(size, word), (order, state, bits, count, start, size, limit, panel_words)
        _compare[words * (words + blocks(min(start, limit), word))](
            *common, *test, num_warps=warps, **NO_SPILLS
        )
        _sweep[1](*common, scores, score_threshold, num_warps=sweep_warps)
    return state[: min(int(state[-1]), limit)]


@triton.jit
def _parts(state: tl.tensor, count: tl.int64, panel: tl.int32) -> tl.tuple:
    """Return the kept indices, a flag for each box that is dropped, and the count kept before a panel.

    A sweep writes the next panel's count, so it never races its own reads.
    """
    return state, state + count, state + 2 * count + panel


@kernel
def _compare(
    order: tl.tensor,
    state: tl.tensor,
    bits: tl.tensor,
    count: tl.int64,
    start: tl.int32,
    size: tl.int32,
    limit: tl.int32,
    WORDS: tl.constexpr,
    boxes: tl.tensor,
    labels: tl.tensor,
    iou_threshold: tl.float64,
    option: tl.int64,
    measure: tl.constexpr,
    WORK: tl.constexpr,
    PAIRS: tl.constexpr,
) -> None:
    """Compare a word of the panel's boxes, one a thread, with a word of earlier ones.

    If those are of the panel, bit i of `bits[box, word]` tells whether box i of that word overlaps `box`.
    If they were kept before, a box that one of them overlaps is dropped at once.
    """
    words = tl.cdiv(size, WORD)
    own_word, word = tl.program_id(0) % words, tl.program_id(0) // words
    kept, dropped, kept_counts = _parts(state, count, start // (WORDS * WORD))
    kept_count = tl.load(kept_counts).to(tl.int32)
    in_panel = word < words
    first = tl.where(in_panel, word, word - words) * WORD
    rivals = tl.minimum(tl.where(in_panel, size, kept_count) - first, WORD)
    if (in_panel & (word > own_word)) | (rivals <= 0) | (kept_count >= limit):
        return

    box = own_word * WORD + tl.arange(0, WORD)[None, :]
    later = tl.load(order + start + box, box < size, other=0)
    found = tl.full((PAIRS, WORD), 0, tl.int64)
    done = 0
    while done < rivals:
        bit = done + tl.arange(0, PAIRS)[:, None]
        real = bit < rivals
        earlier = tl.load(order + start + first + bit, real & in_panel, other=0)
        earlier += tl.load(kept + first + bit, real & ~in_panel, other=0)
        iou = measure(boxes, boxes, earlier, later, option, WORK, False)
        beats = (iou > scalar_like(iou_threshold, iou)) & real & (~in_panel | (first + bit < box))
        if labels is not None:
            beats &= tl.load(labels + earlier) == tl.load(labels + later)
        found |= beats.to(tl.int64) << bit.to(tl.int64)
        done += PAIRS
    beaten_by = tl.sum(found, 0, keep_dims=True)
    tl.store(bits + box * WORDS + word, beaten_by, (box < size) & in_panel)
    tl.atomic_or(dropped + start + box, 1, (box < size) & ~in_panel & (beaten_by != 0), sem="relaxed")


@kernel
def _sweep(
    order: tl.tensor,
    state: tl.tensor,
    bits: tl.tensor,
    count: tl.int64,
    start: tl.int32,
    size: tl.int32,
    limit: tl.int32,
    WORDS: tl.constexpr,
    scores: tl.tensor,
    score_threshold: tl.float64,
) -> None:
    """Append the panel's survivors to `kept`.

    What one step tells the next stays in registers, so no thread reads memory that another wrote.
    """
    kept, dropped, kept_counts = _parts(state, count, start // (WORDS * WORD))
    kept_count = tl.load(kept_counts).to(tl.int32)
    bit, every_word = tl.arange(0, WORD), tl.arange(0, WORDS)[None, :]
    own_bit = tl.full((WORD,), 1, tl.int64) << bit.to(tl.int64)
    kept_bits = tl.full((1, WORDS), 0, tl.int64)
    word = 0
    while (word * WORD < size) & (kept_count < limit):
        box = word * WORD + bit
        real = box < size
        index = tl.load(order + start + box, real, other=0)
        eligible = tl.load(dropped + start + box, real, other=1) == 0
        if score_threshold > 0:
            score = tl.load(scores + index)
            eligible &= score > scalar_like(score_threshold, score)
        within = tl.load(bits + box * WORDS + word, real, other=0)
        before = tl.load(
            bits + box[:, None] * WORDS + every_word, real[:, None] & (every_word < word), other=0
        )
        eligible &= tl.max(((before & kept_bits) != 0).to(tl.int32), 1) == 0

        # Iterate to the greedy answer. Each round settles at least one more box, and usually all.
        assumed = tl.full((), 0, tl.int64)
        survivors = tl.sum(tl.where(eligible, own_bit, 0))
        while survivors != assumed:
            assumed = survivors
            survivors = tl.sum(tl.where(eligible & ((within & assumed) == 0), own_bit, 0))

        survives = (survivors & own_bit) != 0
        tl.store(kept + kept_count + _count_bits(survivors & (own_bit - 1)), index, survives)
        kept_count += _count_bits(survivors)
        kept_bits = tl.where(every_word == word, survivors, kept_bits)
        word += 1
    tl.store(kept_counts + 1, kept_count)


@triton.jit
def _count_bits(word: tl.tensor) -> tl.tensor:
    """Count in pairs, nibbles and bytes. A scan across threads would cost barriers."""
    word -= (word >> 1) & 0x5555555555555555
    word = (word & 0x3333333333333333) + ((word >> 2) & 0x3333333333333333)
    word = (word + (word >> 4)) & 0x0F0F0F0F0F0F0F0F
    return ((word * 0x0101010101010101) >> 56).to(tl.int32)
