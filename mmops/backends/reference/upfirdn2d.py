from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor

from mmops.backends.reference import backend
from mmops.backends.reference._chunks import summed_dtype


@backend.kernel("upfirdn2d")
def upfirdn2d(
    input: Tensor, filter: Tensor, up: Sequence[int], down: Sequence[int], padding: Sequence[int], gain: float
) -> Tensor:
    images, channels, height, width = input.shape
    pixels = input.to(summed_dtype(input)).view(images, channels, height, 1, width, 1)
    stuffed = F.pad(pixels, (0, up[0] - 1, 0, 0, 0, up[1] - 1)).view(images, channels, height * up[1], -1)
    # In two steps, since one side may be cropped by more than there is before the other is padded.
    padded = F.pad(F.pad(stuffed, [max(each, 0) for each in padding]), [min(each, 0) for each in padding])
    weight = (filter * gain).to(padded.dtype).expand(channels, 1, -1, -1)
    return F.conv2d(padded, weight, stride=(down[1], down[0]), groups=channels).to(input.dtype)
