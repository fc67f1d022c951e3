import types
from typing import Any

import torch
from torch.nn.parallel import scatter_gather

from mmops.bench.workload import Call, Contest, Peer, Setup, workload
from mmops.parallel import scatter
from mmops.testing.calls import tensors_in

_IMAGES = 8


def _detection_batch(levels: int, pinned: bool) -> dict[str, Any]:
    """Images, padded ground truth, and targets for each level: 3 + 4 x `levels` tensors."""

    def rows(*shape: int) -> torch.Tensor:
        return torch.rand(_IMAGES, *shape, pin_memory=pinned)

    def level(number: int) -> dict[str, Any]:
        return {
            "stride": 8 << number % 5,
            "labels": rows(273),
            "deltas": rows(273, 4),
            "weights": (rows(273), rows(273, 4)),
        }

    return {
        "images": rows(3, 256, 256),
        "ground_truth": {"boxes": rows(100, 4), "labels": rows(100)},
        "targets": [level(number) for number in range(levels)],
        "meta": {"image_size": (256, 256), "flipped": False, "mean": [123.7, 116.3, 103.5]},
    }


def _torch_walker_on_the_host() -> Any:
    """Return torch's `scatter` with a bare `chunk` for its leaf copy, which needs an accelerator."""
    leaf = types.SimpleNamespace(apply=lambda devices, _, dim, tensor: tensor.chunk(len(devices), dim))
    return types.FunctionType(scatter_gather.scatter.__code__, {**vars(scatter_gather), "Scatter": leaf})


@workload("scatter", cpu=1, cuda=1, max_growth=12)
def nested_batch(setup: Setup) -> Contest:
    on_host = setup.device.type == "cpu"
    batch, devices = _detection_batch(5 * setup.scale, pinned=not on_host), [setup.device] * 2

    def torch_walker() -> Call:
        walk: Any = _torch_walker_on_the_host() if on_host else scatter_gather.scatter
        return lambda: walk(batch, devices, 0)

    return Contest(lambda: scatter(batch, devices), {"torch": Peer(torch_walker)}, inputs=tensors_in(batch))
