import functools
from typing import Any

import torch
from torch import Tensor

from mmops.bench.workload import Contest, Setup, workload
from mmops.bench.workloads._frames import against_opencv
from mmops.ops.convert_color import convert_color


def _contest(source: str, target: str, code: str) -> Contest:
    return against_opencv(
        functools.partial(convert_color, source=source, target=target),
        lambda cv2, x: cv2.cvtColor(x, getattr(cv2, code)),
        channels=1 if source == "GRAY" else 3,
    )


@workload("convert_color/rgb_to_bgr", cpu=0.8)
def rgb_to_bgr(setup: Setup) -> Contest:
    return _contest("RGB", "BGR", "COLOR_RGB2BGR")


@workload("convert_color/rgb_to_gray", cpu=0.8)
def rgb_to_gray(setup: Setup) -> Contest:
    return _contest("RGB", "GRAY", "COLOR_RGB2GRAY")


@workload("convert_color/gray_to_rgb", cpu=0.8)
def gray_to_rgb(setup: Setup) -> Contest:
    return _contest("GRAY", "RGB", "COLOR_GRAY2RGB")


@workload("convert_color/rgb_to_ycbcr", cpu=0.8)
def rgb_to_ycbcr(setup: Setup) -> Contest:
    """OpenCV's YCrCb is the same work with other weights: it has the full range, and Cr before Cb."""

    def compare(array: Any, result: Tensor) -> None:
        full = torch.from_numpy(array)[..., [0, 2, 1]] - torch.tensor([0.0, 128, 128])
        limited = full * torch.tensor([219, 224, 224]) / 255 + torch.tensor([16, 128, 128])
        torch.testing.assert_close(limited, result.float(), rtol=0, atol=1.5)  # OpenCV rounds twice, we once.

    contest = _contest("RGB", "YCbCr", "COLOR_RGB2YCrCb")
    contest.compare = compare
    return contest
