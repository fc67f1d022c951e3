"""Copies to a GPU."""

import functools

import torch
from torch import Tensor

from mmops.backends.cuda import backend


@functools.cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@backend.kernel("scatter")
def scatter(tensors: list[Tensor], device: torch.device) -> list[Tensor]:
    """Upload on a background stream, so that the copies overlap the work that is still queued."""
    # Only a dense tensor can be recorded on a stream. The interpreter's device is the host.
    wanted = [at for at, each in enumerate(tensors) if each.is_cpu and each.layout == torch.strided]
    uploads = {}
    if wanted and device.type == "cuda":
        consumer, background = torch.cuda.current_stream(device), _copy_stream(device)
        with torch.cuda.stream(background):
            uploads = {at: tensors[at].to(device, non_blocking=True) for at in wanted}
        consumer.wait_stream(background)
        for upload in uploads.values():
            # The allocator would otherwise reuse its memory for the next upload while the consumer reads.
            upload.record_stream(consumer)
    # Between GPUs, torch itself orders a copy after the work on both current streams.
    return [uploads[at] if at in uploads else each.to(device) for at, each in enumerate(tensors)]


@backend.kernel("gather")
def gather(tensors: list[Tensor], device: torch.device, dim: int) -> Tensor:
    # Not in the background: the result is needed next, and the caller may then change a pinned source.
    if len(tensors) == 1:
        return tensors[0].to(device)
    return torch.cat([each.to(device) for each in tensors], dim)
