"""Profile one training step of MMDetection models, and show the share of it that mmops takes.

    python -m scripts.profile_mmdet_step [CONFIG ...]

The models keep their configs' numbers of proposals and queries. Weights and images are random.
"""

from __future__ import annotations

import argparse
import collections
import time
import warnings

import torch
from torch.profiler import ProfilerActivity, profile

from scripts import mmdet_models as models

_CONFIGS = [
    "dcn/faster-rcnn_r50_fpn_dpool_1x_coco.py",
    "deformable_detr/deformable-detr_r50_16xb2-50e_coco.py",
]


def profile_step(name: str, images: int, height: int, width: int) -> None:
    model = models.build(models.without_downloads(models.load_config(name).model))

    def step(batch: dict) -> float:
        data = model.data_preprocessor(batch, True)
        model.zero_grad()
        start = time.perf_counter()
        model.parse_losses(model(**data, mode="loss"))[0].backward()
        return time.perf_counter() - start

    model.train()
    step(models.images(1, 128, 128))  # Loads or compiles the kernels.
    batch = models.images(images, height, width)
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        total = step(batch)

    seconds, calls = collections.Counter(), collections.Counter()
    for event in profiler.events():
        if _is_outermost_op(event):
            seconds[event.name] += event.cpu_time_total / 1e6
            calls[event.name] += 1
    print(f"{name}: {images}x3x{height}x{width}, {torch.get_num_threads()} threads, {total:.2f} s")
    for op, spent in [*seconds.most_common(), ("all of mmops", seconds.total())]:
        print(f"  {op:42} {calls[op] or calls.total():3} calls {spent * 1e3:8.1f} ms {spent / total:6.1%}")


def _is_outermost_op(event: torch.autograd.profiler_util.FunctionEvent) -> bool:
    """An op is recorded again each time that it is redispatched."""
    if not event.name.startswith("mmops::"):
        return False
    parent = event.cpu_parent
    while parent is not None and not parent.name.startswith("mmops::"):
        parent = parent.cpu_parent
    return parent is None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "configs", nargs="*", default=_CONFIGS, help="paths below MMDetection's configs folder"
    )
    parser.add_argument("--images", type=int, default=1)
    parser.add_argument("--size", type=int, nargs=2, default=(800, 1333), metavar=("HEIGHT", "WIDTH"))
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    with models.as_in_a_runner():
        for name in options.configs:
            profile_step(name, options.images, *options.size)


if __name__ == "__main__":
    main()
