"""The functions of `mmcv._ext` that projects call, themselves or through a copy of mmcv's wrappers.

They have the order of mmcv's arguments, and the keywords that its wrappers use. Most fill buffers that their
caller made. Sizes that the tensors show, and working memory, are taken and left unused.
"""

from mmops.compat.mmcv.extension import attention, boxes, convolution, loss, points, pooling, voxels
from mmops.compat.mmcv.objects import get_compiler_version, get_compiling_cuda_version

FUNCTIONS = {
    "get_compiler_version": get_compiler_version,
    "get_compiling_cuda_version": get_compiling_cuda_version,
    **{
        name: getattr(module, name)
        for module in (attention, boxes, convolution, loss, points, pooling, voxels)
        for name in module.__all__
    },
}
