"""DeformRoIPool: RoIAlign's average, with each bin moved by an offset."""

from collections.abc import Sequence

from torch import Tensor

from mmops.backends.cpu import backend
from mmops.backends.cpu._pooling import launch, upright_average, upright_forward
from mmops.backends.cpu._runtime import memory


@backend.kernel("deform_roi_pool", dtypes=memory.ALL_DTYPES, memory_format=launch.FORMATS)
def deform_roi_pool(
    input: Tensor,
    rois: Tensor,
    offset: Tensor | None,
    output_size: Sequence[int],
    scale: float,
    ratio: int,
    gamma: float,
) -> Tensor:
    call = launch.describe(input, output_size, scale, ratio, gamma=gamma)
    return upright_forward.forward(input, rois, offset, call)


@deform_roi_pool.backward(deterministic=True, stand_ins=True)
def deform_roi_pool_backward(
    grad_output: Tensor,
    input: Tensor,
    rois: Tensor,
    offset: Tensor | None,
    output_size: Sequence[int],
    scale: float,
    ratio: int,
    gamma: float,
    *,
    needs_grad: Sequence[bool],
) -> tuple[Tensor | None, Tensor | None]:
    call = launch.describe(input, output_size, scale, ratio, gamma=gamma)
    grad_offset = None
    if needs_grad[1] and offset is not None:  # First, so that its copy of the input is freed in time.
        grad_offset = upright_average.offset_gradient(grad_output, input, rois, offset, call)
    grad_input = (
        upright_average.input_gradient(grad_output, input, rois, offset, call) if needs_grad[0] else None
    )
    return grad_input, grad_offset
