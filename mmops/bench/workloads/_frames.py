"""What the image workloads share."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mmops.bench.workload import Call, Contest, Peer


def against_opencv(
    ours: Callable[[Tensor], Tensor], theirs: Callable[[Any, Any], Any], channels: int = 3
) -> Contest:
    """Contest a 1080p uint8 frame. `theirs` takes the module `cv2` and the frame as an array."""
    frame = torch.randint(256, (1080, 1920, channels), dtype=torch.uint8)

    def opencv() -> Call:
        import cv2

        cv2.setNumThreads(torch.get_num_threads())
        array = frame.numpy()
        return lambda: theirs(cv2, array)

    def compare(array: Any, result: Tensor) -> None:
        torch.testing.assert_close(torch.from_numpy(array).view_as(result), result)

    return Contest(lambda: ours(frame), {"opencv": Peer(opencv)}, [frame], ("copy", frame.clone), compare)
