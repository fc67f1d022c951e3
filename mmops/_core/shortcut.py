"""Going round `torch.library` where it would add nothing but time."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from mmops._core import execution
from mmops._core.dispatch import pin, select
from mmops._core.op import probe
from mmops._core.tensor_op import TensorOp


class PixelOp(TensorOp):
    """An op from one tensor to one, which runs eager calls on uint8 host tensors without `torch.library`.

    They can have no gradient, and a whole frame takes only a few times as long as the way through it.
    """

    def __call__(self, x: Tensor, *options: Any) -> Any:
        if torch.compiler.is_compiling() or probe.op is self or not _is_plain_and_unobserved(x):
            return super().__call__(x, *options)
        # What is left of `execution.forward` when neither dtype nor device can change.
        args = (x, *options)
        route = select(self, args, pin.name)
        result = route.kernel.function(route.fit(x, torch.uint8, is_feature=True), *options)
        execution._check(route, "kernel", result, self._shape(*args), torch.uint8, x.device)
        return result.contiguous()


def _is_plain_and_unobserved(x: Tensor) -> bool:
    """Most of these are private calls of torch. `tests/layout/test_shortcut.py` guards each."""
    return (
        type(x) is Tensor
        and x.dtype is torch.uint8
        and x.is_cpu
        and x.numel() > 0
        and not torch._C._is_torch_function_mode_enabled()
        and not torch._C._len_torch_dispatch_stack()
        and not torch._C._are_functorch_transforms_active()
        and not torch._C._is_tracing()
        and not torch._C._is_any_autocast_enabled()
        and not torch._C._autograd._profiler_enabled()
    )
