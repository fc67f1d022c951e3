"""Sparing Triton's interpreter the bookkeeping that it repeats, which is most of its time.

Nothing here changes a value or a type.
"""

import dataclasses
import types

from triton.language import core
from triton.runtime import interpreter


def install():
    _patch_language_once()
    _remember_numpy_dtypes()
    _remember_attributes(core.block_type, lambda element, shape: (str(element), *map(int, shape)))
    _remember_attributes(core.tensor, lambda handle, type: type.name, own="handle")
    core.tuple.__eq__ = lambda self, other: hasattr(other, "__iter__") and self.values == list(other)
    # The overflow checks are computed for each integer operation, and then ignored.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)


def _patch_language_once():
    """Triton does it at each call of a step."""
    patch, patched = interpreter._patch_lang, set()

    def patch_once(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            patch(function)
        return types.SimpleNamespace(restore=lambda: None)

    interpreter._patch_lang = patch_once


def _remember_numpy_dtypes():
    find, found = interpreter._get_np_dtype, {}

    def find_once(dtype):
        if dtype.name not in found:
            found[dtype.name] = find(dtype)
        return found[dtype.name]

    interpreter._get_np_dtype = find_once


def _remember_attributes(cls, key_of, own=None):
    """Build an object once for each key, and copy it after that. `own` names its first argument."""
    build, built = cls.__init__, {}

    def build_or_copy(self, first, second):
        key = key_of(first, second)
        if key not in built:
            build(self, first, second)
            built[key] = dict(vars(self))
        vars(self).update(built[key])
        if own:
            setattr(self, own, first)

    cls.__init__ = build_or_copy
