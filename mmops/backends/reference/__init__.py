"""Plain torch on any device: the definition of each op, and the fallback.

A kernel here needs no backward: the dispatcher differentiates it with autograd.
"""

from mmops import Backend

backend = Backend("reference", device_type=None, kernels=__name__)
