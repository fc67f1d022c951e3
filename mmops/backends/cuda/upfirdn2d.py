"""Resampling with an output pixel to each lane, which visits only the taps that meet an input pixel."""

from collections.abc import Sequence

import triton.language as tl
from torch import Tensor

from mmops._upfirdn import differentiate_with_itself
from mmops.backends.cuda import backend
from mmops.backends.cuda._runtime.arithmetic import load_widened, scalar_like, zero_sums
from mmops.backends.cuda._runtime.launch import FLOATS, blocks, index_type, kernel
from mmops.backends.cuda._runtime.tile_sizes import TILE_SIZES

Pair = Sequence[int]


@backend.kernel("upfirdn2d", dtypes=FLOATS)
def upfirdn2d(input: Tensor, filter: Tensor, up: Pair, down: Pair, padding: Pair, gain: float) -> Tensor:
    (images, channels, height, width), (taps_y, taps_x) = input.shape, filter.shape
    left, right, top, bottom = padding
    rows = (height * up[1] + top + bottom - taps_y) // down[1] + 1
    columns = (width * up[0] + left + right - taps_x) // down[0] + 1
    result = input.new_empty((images, channels, rows, columns))
    count, (block, _, warps) = result.numel(), TILE_SIZES["upfirdn2d"]
    sizes = count, height, width, rows, columns, taps_y, taps_x, top, left, down[1], down[0]
    index = index_type(input.numel(), count, rows * down[1], columns * down[0])
    _resample[blocks(count, block)](
        input, filter, result, *sizes, gain, up[1], up[0], index, block, num_warps=warps
    )
    return result


differentiate_with_itself(upfirdn2d, backend.name)


@kernel
def _resample(
    input: tl.tensor,
    filter: tl.tensor,
    result: tl.tensor,
    count: tl.int64,
    height: tl.int32,
    width: tl.int32,
    rows: tl.int32,
    columns: tl.int32,
    taps_y: tl.int32,
    taps_x: tl.int32,
    top: tl.int32,
    left: tl.int32,
    down_y: tl.int32,
    down_x: tl.int32,
    gain: tl.float64,
    UP_Y: tl.constexpr,
    UP_X: tl.constexpr,
    INDEX: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    at = tl.program_id(0).to(INDEX) * BLOCK + tl.arange(0, BLOCK)
    plane, inside = at // columns // rows, at < count
    # Where the filter starts on the upsampled map, and its first tap that meets a pixel.
    y, x = at // columns % rows * down_y - top, at % columns * down_x - left
    first_y, first_x = (UP_Y - y % UP_Y) % UP_Y, (UP_X - x % UP_X) % UP_X
    sums, i = zero_sums((BLOCK,), input), 0
    while i < taps_y:
        row, j = (y + first_y + i) // UP_Y, 0
        in_rows = inside & (first_y + i < taps_y) & (row >= 0) & (row < height)
        while j < taps_x:
            column = (x + first_x + j) // UP_X
            meets = in_rows & (first_x + j < taps_x) & (column >= 0) & (column < width)
            weight = tl.load(filter + (first_y + i) * taps_x + first_x + j, meets, 0.0).to(sums.dtype)
            sums = tl.fma(load_widened(input + (plane * height + row) * width + column, meets), weight, sums)
            j += UP_X
        i += UP_Y
    tl.store(result + at, (sums * scalar_like(gain, sums)).to(result.dtype.element_ty), inside)
