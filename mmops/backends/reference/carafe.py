import torch
from torch import Tensor

from mmops.backends.reference import backend
from mmops.backends.reference._chunks import summed_dtype


@backend.kernel("carafe")
def carafe(features: Tensor, masks: Tensor, kernel_size: int, groups: int, scale: int) -> Tensor:
    """Add up one shifted view of the features for each tap, so that no window is ever unfolded."""
    batch, channels, height, width = features.shape
    dtype = summed_dtype(features)
    padded = torch.nn.functional.pad(features.to(dtype), [kernel_size // 2] * 4).unflatten(1, (groups, -1))
    taps = masks.to(dtype).reshape(batch, groups, 1, kernel_size**2, height, scale, width, scale).unbind(3)
    output = padded.new_zeros(())
    for tap, mask in enumerate(taps):
        row, column = divmod(tap, kernel_size)
        output = output.addcmul(padded[..., row : row + height, None, column : column + width, None], mask)
    return output.reshape(batch, channels, height * scale, width * scale).to(features.dtype)
