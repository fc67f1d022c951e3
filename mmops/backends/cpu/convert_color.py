"""Colour conversion, compiled for each set of weights, so that a mere swap of channels is one shuffle."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from torch import Tensor

from mmops.backends.cpu import backend
from mmops.backends.cpu._runtime import memory
from mmops.backends.cpu._runtime.addresses import bytes_at
from mmops.backends.cpu._runtime.jit import Step, kernel, step
from mmops.backends.cpu._runtime.memory import Array
from mmops.backends.cpu._runtime.threads import run_parts, thread_count
from mmops.backends.cpu._simd.byte_runs import BYTE, BytesEmitter
from mmops.backends.cpu._simd.codegen import (
    INT32,
    Builder,
    Context,
    Lowering,
    Signature,
    Type,
    Typer,
    Value,
    Values,
    constant,
    emit_shuffle,
)

_BITS = 15  # Weights are fixed-point numbers, with so many bits after the point.
_LANES = 64

Row = tuple[int, ...]  # A weight for each input channel, then the bias.


def _picked_channel(row: Row) -> int | None:
    """Return the input channel of which this output channel is a mere copy, if there is one."""
    is_copy = row[-1] == 0 and [weight for weight in row if weight] == [1 << _BITS]
    return row.index(1 << _BITS) if is_copy else None


def _emit_sum(builder: Builder, row: Row, pairs: Values) -> Value:
    """Emit one output channel as int32, from input channels that alternate in pairs.

    Multiplying neighbours and adding them is one instruction on x86, where the weights fit 16 bits.
    """
    *weights, bias = row
    lanes, bias = pairs[0].type.count // 2, bias + (1 << _BITS - 1)
    total = constant(INT32, [bias] * lanes)
    for at, pair in enumerate(pairs):
        factors = constant(INT32, [*weights, 0][2 * at : 2 * at + 2] * lanes)
        products = builder.mul(builder.zext(pair, factors.type), factors)
        even, odd = (emit_shuffle(builder, range(first, 2 * lanes, 2), products) for first in (0, 1))
        total = builder.add(total, builder.add(even, odd))
    total = builder.ashr(total, constant(INT32, [_BITS] * lanes))
    lowest, highest = (bias + 255 * sum(extreme(weight, 0) for weight in weights) for extreme in (min, max))
    if lowest < 0 or highest >> _BITS > 255:
        for comparison, bound in ((">", constant(INT32, [255] * lanes)), ("<", constant(INT32, [0] * lanes))):
            total = builder.select(builder.icmp_signed(comparison, total, bound), bound, total)
    return total


def _emit_interleaved(builder: Builder, rows: tuple[Row, ...], block: Value) -> Value:
    channels = len(rows[0]) - 1
    starts = range(0, block.type.count, channels)
    picks = [each for each in map(_picked_channel, rows) if each is not None]
    if len(picks) == len(rows):
        return emit_shuffle(builder, [start + each for start in starts for each in picks], block)
    pairs = [
        emit_shuffle(
            builder, [start + min(c, channels - 1) for start in starts for c in (first, first + 1)], block
        )
        for first in range(0, channels, 2)
    ]
    packed = constant(INT32, [0] * len(starts))
    for at, row in enumerate(rows):
        packed = builder.or_(
            packed, builder.shl(_emit_sum(builder, row, pairs), constant(INT32, [8 * at] * len(starts)))
        )
    packed = builder.bitcast(packed, ir.VectorType(BYTE, 4 * len(starts)))
    return emit_shuffle(
        builder, [4 * pixel + at for pixel in range(len(starts)) for at in range(len(rows))], packed
    )


def _emit_plane(builder: Builder, row: Row, planes: Values) -> Value:
    if (picked := _picked_channel(row)) is not None:
        return planes[picked]
    lanes = planes[0].type.count
    alternating = [lane + side for lane in range(lanes) for side in (0, lanes)]
    pairs = [emit_shuffle(builder, alternating, *planes[at : at + 2]) for at in range(0, len(planes), 2)]
    return builder.trunc(_emit_sum(builder, row, pairs), planes[0].type)


def _block_converter(rows: tuple[Row, ...], interleaved: bool, lanes: int) -> Step:
    """Make the intrinsic that converts `lanes` pixels. Planes are `stride` apart, unless interleaved."""
    channels = len(rows[0]) - 1

    @intrinsic
    def convert(typer: Typer, dst: Type, dst_at: Type, src: Type, src_at: Type, stride: Type) -> Lowering:
        def generate(context: Context, builder: Builder, _: Signature, args: Values) -> None:
            target, target_at, source, source_at, plane_stride = args
            load = BytesEmitter(context, builder, src, source).load
            store = BytesEmitter(context, builder, dst, target).store

            def plane_at(start: Value, channel: int) -> Value:
                return builder.add(start, builder.mul(plane_stride, start.type(channel)))

            if interleaved:
                store(target_at, _emit_interleaved(builder, rows, load(source_at, channels * lanes)))
            else:
                planes = [load(plane_at(source_at, channel), lanes) for channel in range(channels)]
                for channel, row in enumerate(rows):
                    store(plane_at(target_at, channel), _emit_plane(builder, row, planes))

        return types.none(dst, types.intp, src, types.intp, types.intp), generate

    return convert


@functools.cache
def _kernel_for(weights: tuple[int, ...], sources: int, interleaved: bool) -> Callable[..., None]:
    rows = tuple(weights[at : at + sources + 1] for at in range(0, len(weights), sources + 1))
    targets = len(rows)
    dst_stride, src_stride = (targets, sources) if interleaved else (1, 1)
    convert_block, convert_pixel = (_block_converter(rows, interleaved, n) for n in (_LANES, 1))

    @step
    def convert_blocks(begin: int, end: int, dst: Array, src: Array, plane: int) -> None:
        at, end = begin * _LANES, min(end * _LANES, len(src) // sources)
        while at < end:
            image, first = divmod(at, plane)
            count = min(plane - first, end - at)
            dst_at = image * plane * targets + first * dst_stride
            src_at = image * plane * sources + first * src_stride
            if count < _LANES:
                for n in range(count):
                    convert_pixel(dst, dst_at + n * dst_stride, src, src_at + n * src_stride, plane)
            else:
                for start in range(0, count, _LANES):
                    n = min(start, count - _LANES)  # The last block overlaps the one before.
                    convert_block(dst, dst_at + n * dst_stride, src, src_at + n * src_stride, plane)
            at += count

    def convert(begin: int, end: int, dst: int, src: int, pixels: int, plane: int) -> None:
        """Convert images of `plane` pixels each."""
        target, source = bytes_at(dst, pixels * targets), bytes_at(src, pixels * sources)
        convert_blocks(begin, end, target, source, plane)

    return kernel(convert)


@backend.kernel("convert_color", dtypes=torch.uint8)
def convert_color(x: Tensor, dim: int, weights: Sequence[int]) -> Tensor:
    shape = list(x.shape)
    sources, plane = shape[dim], math.prod(shape[dim:][1:])
    shape[dim] = len(weights) // (sources + 1)
    result = memory.empty(shape, torch.uint8)
    convert = _kernel_for(tuple(weights), sources, plane == 1)
    pixels = x.numel() // sources
    threads = thread_count(pixels * (sources + shape[dim]))
    blocks, addresses = -(-pixels // _LANES), (result.data_ptr(), x.data_ptr())
    run_parts(convert, threads, blocks, *addresses, pixels, pixels if plane == 1 else plane)
    return result
