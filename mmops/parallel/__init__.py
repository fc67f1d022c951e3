"""Data parallelism that runs unchanged on a CPU, on GPUs and on a vendor's device."""

from mmops.parallel._collate import collate
from mmops.parallel._data_container import DataContainer
from mmops.parallel._gather import gather
from mmops.parallel._scatter import scatter, scatter_kwargs
from mmops.parallel._wrappers import DataParallel, DistributedDataParallel, is_module_wrapper

__all__ = [
    "DataContainer",
    "DataParallel",
    "DistributedDataParallel",
    "collate",
    "gather",
    "is_module_wrapper",
    "scatter",
    "scatter_kwargs",
]
