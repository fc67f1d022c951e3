"""Describing the CPU backend's cache of compiled kernels."""

from __future__ import annotations

from mmops._core import registry


def why_no_cache() -> str | None:
    if reason := registry.get_backend("cpu").why_unavailable():
        return reason
    from mmops.backends.cpu._runtime.numba_private import WHY_PLAIN_JIT

    return WHY_PLAIN_JIT


def describe() -> str:
    """Say what kernels are compiled for, and what each folder holds."""
    if reason := why_no_cache():
        return f"CPU kernels are not cached: {reason}"
    from mmops.backends.cpu._runtime import cache, processor

    lines = [f"CPU kernels are compiled for {processor.TARGET.name}, and cached in"]
    for folder in cache.folders():
        held = [
            f"{len(files)} for {target} ({sum(file.stat().st_size for file in files) / 1e6:.1f} MB)"
            for target, files in cache.contents(folder).items()
        ]
        lines.append(f"  {folder}: {', '.join(held) or 'none'}")
    return "\n".join(lines)
