"""Making Triton's interpreter fail where only a GPU would.

It runs programs one after another on raw host addresses, and fills masked lanes with zeros. That hides
accesses out of bounds, races between programs, and the use of masked lanes, which are undefined.
"""

import numpy as np
import torch
from triton.runtime import interpreter

_NOBODY, _SEVERAL = -1, -2
_CONFLICTS = {"load": ("store", "atomic"), "store": ("load", "store", "atomic"), "atomic": ("load", "store")}


class _Watched:
    """A tensor passed to the running kernel, and which program has touched each element in which way."""

    def __init__(self, name, tensor):
        self.name, self.start, self.itemsize = name, tensor.data_ptr(), tensor.itemsize
        last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        self.length = last + 1 if tensor.numel() else 0
        self.programs = {}

    def holds(self, low, high):
        return self.start <= low and high < self.start + self.length * self.itemsize

    def touch(self, access, addresses, program):
        if self.length > 1 << 26:  # The test of 64-bit offsets maps gigabytes that it never touches.
            return
        elements = (addresses - self.start) // self.itemsize
        for other in _CONFLICTS[access]:
            if other in self.programs:
                before = self.programs[other][elements]
                if ((before != _NOBODY) & (before != program)).any():
                    raise AssertionError(f"race on {self.name}: {access} after another program's {other}")
        if access not in self.programs:
            self.programs[access] = np.full(self.length, _NOBODY, np.int32)
        before = self.programs[access][elements]
        self.programs[access][elements] = np.where(
            (before == _NOBODY) | (before == program), program, _SEVERAL
        )


def install():
    builder, watched = interpreter.interpreter_builder, []
    launch = interpreter.GridExecutor.__call__
    load, store, atomic = builder.create_masked_load, builder.create_masked_store, builder.create_atomic_rmw

    def check(access, pointers, mask):
        addresses = pointers.data[mask.data.astype(bool)].astype(np.int64)
        if addresses.size:
            low, high = int(addresses.min()), int(addresses.max())
            tensor = next((each for each in watched if each.holds(low, high)), None)
            if tensor is None:
                raise AssertionError(f"a {access} reaches outside the kernel's tensors")
            tensor.touch(access, addresses, int(np.ravel_multi_index(builder.grid_idx, builder.grid_dim)))

    def watched_launch(executor, *args, **kwargs):
        named = {**dict(zip(executor.arg_names, args, strict=False)), **kwargs}
        watched[:] = [
            _Watched(name, each)
            for name, argument in named.items()
            for each in (argument if isinstance(argument, tuple) else (argument,))
            if isinstance(each, torch.Tensor)
        ]
        return launch(executor, *args, **kwargs)

    def checked_load(pointers, mask, other, *rest):
        check("load", pointers, mask)
        if other is None:  # All bits set: NaN, or -1.
            dtype = pointers.get_element_ty()
            poison = np.full(pointers.data.shape, -1, f"i{max(dtype.primitive_bitwidth // 8, 1)}")
            other = interpreter.TensorHandle(poison.view(interpreter._get_np_dtype(dtype)), dtype)
        return load(pointers, mask, other, *rest)

    def checked_store(pointers, value, mask, *rest):
        check("store", pointers, mask)
        return store(pointers, value, mask, *rest)

    def checked_atomic(operation, pointers, value, mask, *rest):
        check("atomic", pointers, mask)
        return atomic(operation, pointers, value, mask, *rest)

    interpreter.GridExecutor.__call__ = watched_launch
    builder.create_masked_load, builder.create_masked_store = checked_load, checked_store
    builder.create_atomic_rmw = checked_atomic
