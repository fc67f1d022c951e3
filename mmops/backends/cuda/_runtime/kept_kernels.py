"""Launching a compiled kernel again, without Triton's bookkeeping. Its private names are used here alone."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import triton
from triton.compiler import CompiledKernel
from triton.runtime import driver

# Takes a launch's arguments. Returns them by name, what Triton specialises on, and the other keywords.
Binder = Callable[..., tuple[dict[str, Any], list[Hashable], dict[str, Hashable]]]


class _Loaded(NamedTuple):
    run: Callable[..., None]
    function: int
    metadata: tuple[int, ...]
    owner: CompiledKernel  # Unloads the function when it is freed.


class KeptKernels:
    """The variants of one function that have been launched, on each device.

    They are told apart by Triton's own binder, so a launch gets the variant that Triton would choose.
    """

    def __init__(self, jitted: triton.JITFunction) -> None:
        self._jitted = jitted
        self._devices: dict[int, tuple[Binder, dict[Hashable, _Loaded]]] = {}

    def launch(self, programs: int, args: tuple[Any, ...], options: dict[str, Any]) -> bool:
        """Launch the variant for these arguments on the current stream; return False if none is kept."""
        if not self._devices or _is_profiled():
            return False
        active = driver.active
        device = active.get_current_device()
        if device not in self._devices:
            return False
        bind, variants = self._devices[device]
        bound, specialisation, keywords = bind(*args, **options)
        loaded = variants.get((*specialisation, *keywords.items()))
        if loaded is None:
            return False
        run, function, metadata, _ = loaded
        stream = active.get_current_stream(device)
        run(programs, 1, 1, stream, function, metadata, None, None, None, *bound.values())
        return True

    def keep(self, compiled: CompiledKernel, args: tuple[Any, ...], options: dict[str, Any]) -> None:
        """Keep what these arguments have compiled to, unless this Triton's private names have changed."""
        try:
            device = driver.active.get_current_device()
            bind = self._jitted.device_caches[device][-1]
            bound, specialisation, keywords = bind(*args, **options)
            loaded = _Loaded(compiled.run, compiled.function, compiled.packed_metadata, compiled)
            _is_profiled()
            # With no programs, the launcher checks its arguments and runs nothing.
            stream = driver.active.get_current_stream(device)
            loaded.run(0, 1, 1, stream, loaded.function, loaded.metadata, None, None, None, *bound.values())
            self._devices.setdefault(device, (bind, {}))[1][(*specialisation, *keywords.items())] = loaded
        except (AttributeError, LookupError, TypeError, ValueError):
            pass


def _is_profiled() -> bool:
    """Tell whether a profiler has hooked Triton's launches. Since 3.5 the hook is a chain of calls."""
    hook = triton.knobs.runtime.launch_enter_hook
    return bool(getattr(hook, "calls", hook))
