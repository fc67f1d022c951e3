"""Tune the Triton kernels' tile sizes on this machine's GPU.

    python -m scripts.tune_tiles [--write] [ROW ...]

Each number of a row is halved and doubled for as long as the calls that read the row get faster and still
give the same results. `--write` puts the winners into mmops/backends/cuda/_runtime/tile_sizes.py.
"""

from __future__ import annotations

import argparse
import functools
import re
import statistics
from collections.abc import Callable, Iterator
from pathlib import Path
from unittest import mock

import torch

import mmops
from mmops import ops
from mmops.backends.cuda._runtime import launch, tile_sizes
from mmops.backends.cuda._runtime.tile_sizes import TILE_SIZES, TileSize
from mmops.bench.workload import Call, Setup, find_workloads, training
from mmops.bench.workloads.box_iou_rotated import rotated_boxes
from mmops.testing import assert_close
from mmops.testing.calls import tensors_in
from mmops.testing.samples._polygons import corners_of

Timer = Callable[[Call], float]

_NOISE = 0.03  # A smaller gain is not believed.
_LARGEST = TileSize(rows=16384, columns=1024, warps=32)
_LAUNCH_CYCLES = 200_000  # The GPU is kept busy for so long, while the host makes a launch.


class Unbuildable(Exception):
    """Stands for `KernelUnavailable`, after which the kernel would be passed over with any tile."""


def rows_read_by(call: Call) -> set[str]:
    """Find out by emptying the table, and putting back each row that the call misses."""
    table = dict(TILE_SIZES)
    TILE_SIZES.clear()
    try:
        while True:
            try:
                call()
                return set(TILE_SIZES)
            except KeyError as error:
                if error.args[0] in TILE_SIZES:
                    raise
                TILE_SIZES[error.args[0]] = table[error.args[0]]
    finally:
        TILE_SIZES.clear()
        TILE_SIZES.update(table)


def kernel_ms(call: Call) -> float:
    """Return the median time that a call spends in Triton's kernels. The host's time would hide a gain."""
    run, spans = launch.Launcher._launch, []

    def timed(*args: object, **options: object) -> None:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        torch.cuda._sleep(_LAUNCH_CYCLES)
        start.record()
        run(*args, **options)
        end.record()
        spans.append((start, end))

    times: list[float] = []
    with mock.patch.object(launch.Launcher, "_launch", timed):
        while len(times) < 7 and sum(times) < 20:
            spans.clear()
            call()
            torch.cuda.synchronize()
            times.append(sum(start.elapsed_time(end) for start, end in spans))
    return statistics.median(times)


def neighbours(tile: TileSize) -> Iterator[TileSize]:
    """Yield the tiles with one number halved or doubled. A tile keeps its count of axes."""
    for field, value in tile._asdict().items():
        if field != "columns" or value > 1:
            least = 2 if field == "columns" else 1
            for other in (value // 2, value * 2):
                if least <= other <= getattr(_LARGEST, field):
                    yield tile._replace(**{field: other})


def _assert_same(actual: object, expected: object) -> None:
    """Another tile sums in another order, so floats agree to a share of their largest value."""
    for got, want in zip(tensors_in(actual), tensors_in(expected), strict=True):
        is_rounded = want.is_floating_point() and want.numel() > 0
        share = 100 * torch.finfo(want.dtype).eps if is_rounded else 0
        assert_close(got, want, rtol=0, atol=min(share, 0.02) * want.abs().max().item() if is_rounded else 0)


def tune(row: str, calls: list[Call], timer: Timer) -> tuple[TileSize, float]:
    """Leave the best tile that was found in the table. Return it, and its time over that of the first."""
    best = TILE_SIZES[row]
    expected, times = [call() for call in calls], [timer(call) for call in calls]
    ratios = {best: 1.0}

    def ratio(tile: TileSize) -> float:
        if tile not in ratios:
            TILE_SIZES[row] = tile
            try:
                with mock.patch.object(launch, "KernelUnavailable", Unbuildable):
                    _assert_same([call() for call in calls], expected)
            except (AssertionError, Unbuildable) as error:
                print(f"{row}: {tuple(tile)} is rejected: {str(error).splitlines()[0]}")
                ratios[tile] = float("inf")
            else:
                ratios[tile] = statistics.geometric_mean(
                    timer(c) / t for c, t in zip(calls, times, strict=True)
                )
        return ratios[tile]

    try:
        while ratio(rival := min(neighbours(best), key=ratio)) < ratios[best] * (1 - _NOISE):
            best = rival
    finally:
        TILE_SIZES[row] = best
    return best, ratios[best]


def rewritten(source: str, row: str, tile: TileSize) -> str:
    return re.sub(rf'("{re.escape(row)}": TileSize)\(.*?\)', rf"\g<1>{tuple(tile)}", source)


def further_calls(device: torch.device, scale: float = 1.0) -> Iterator[Call]:
    """Yield calls of ordinary sizes, times `scale`, for the rows that no benchmark reads on a GPU."""

    def size(count: int) -> int:
        return max(round(count * scale), 2)

    def trained(forward: Call, *inputs: torch.Tensor) -> Call:
        leaves = [each.requires_grad_() for each in inputs]
        return training(forward, leaves, torch.randn_like(forward()))

    maps = torch.randn(2, 256, size(100), size(168), device=device)
    masks = torch.rand(2, 25, 2 * size(100), 2 * size(168), device=device)
    yield functools.partial(
        ops.carafe, maps.contiguous(memory_format=torch.channels_last), masks.clone(), 5, 1, 2
    )
    yield trained(lambda: ops.carafe(maps, masks, 5, 1, 2), maps, masks)

    logits = torch.randn(size(400_000), 80, device=device)
    labels = torch.randint(81, (len(logits),), device=device)
    yield trained(lambda: ops.sigmoid_focal_loss(logits, labels), logits)
    frame = torch.randint(256, (size(2160), size(3840), 3), dtype=torch.uint8, device=device)
    yield lambda: ops.convert_color(frame, "RGB", "YCbCr")

    rotated, scores = rotated_boxes(size(4000)).to(device), torch.rand(size(4000), device=device)
    corners = corners_of(rotated)
    upright = torch.cat([rotated[:, :2], rotated[:, :2] + rotated[:, 2:4]], dim=1)
    yield lambda: ops.bbox_overlaps(upright, upright)
    yield lambda: ops.box_iou_rotated(rotated, rotated)
    yield lambda: ops.box_iou_quadri(corners, corners)
    yield lambda: ops.nms_rotated(rotated, scores, 0.5)
    yield lambda: ops.nms_quadri(corners, scores, 0.5)
    moved = (rotated + 1)[None]
    yield trained(lambda: ops.diff_iou_rotated_2d(moved, rotated[None]), moved)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("rows", nargs="*", metavar="ROW", help="of the table; all by default")
    parser.add_argument("--write", action="store_true", help="rewrite the table")
    arguments = parser.parse_args()
    if unknown := [row for row in arguments.rows if row not in TILE_SIZES]:
        parser.error(f"unknown row {unknown[0]!r}; the rows are: {', '.join(TILE_SIZES)}")
    if not torch.cuda.is_available():
        parser.error("torch finds no CUDA device")
    device, path = torch.device("cuda", torch.cuda.current_device()), Path(tile_sizes.__file__)
    print(torch.cuda.get_device_name(device))
    with mmops.use_backend("cuda"):
        calls = [each.build(Setup(device)).ours for each in find_workloads((), "cuda")]
        readers = [(call, rows_read_by(call)) for call in (*calls, *further_calls(device))]
        for row in arguments.rows or list(TILE_SIZES):
            if not (its_calls := [call for call, rows in readers if row in rows]):
                print(f"{row}: no call reads it")
                continue
            before, (tile, ratio) = TILE_SIZES[row], tune(row, its_calls, kernel_ms)
            print(f"{row}: {tuple(before)} -> {tuple(tile)}, {ratio:.2f} of the time")
            if arguments.write:
                path.write_text(rewritten(path.read_text(), row, tile))


if __name__ == "__main__":
    main()
