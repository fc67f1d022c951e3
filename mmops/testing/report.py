"""Summing up a run of the conformance suite."""

from __future__ import annotations

from collections import Counter, defaultdict
from typing import NamedTuple

PASSED, FAILED, NOT_PROVIDED = "passed", "failed", "not provided"


class Result(NamedTuple):
    """How one case ended. It holds only strings, so that it can travel between processes."""

    backend: str
    device: str
    op: str
    dtype: str
    check: str
    status: str
    reason: str = ""


class Report:
    """The results of a run, as an op x dtype table for each backend and device."""

    def __init__(self, results: list[Result]) -> None:
        self.cells: dict[tuple[str, str], dict[tuple[str, str], str]] = defaultdict(dict)
        self.reasons: dict[tuple[str, str], dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
        for result in sorted(results, key=lambda each: (NOT_PROVIDED, PASSED, FAILED).index(each.status)):
            # Arguments are checked before any kernel runs, so passing that says nothing of a backend.
            if (result.check, result.status) != ("errors", PASSED):
                self.cells[result.backend, result.device][result.op, result.dtype] = result.status
        for result in results:
            target = (result.backend, result.device)
            if result.reason and self.cells[target].get((result.op, result.dtype)) == NOT_PROVIDED:
                reason = result.reason.removeprefix(f"{result.backend}: ")
                self.reasons[target][reason.replace(f"no {result.op} kernel", "no kernel")].add(result.op)

    def idle_backends(self) -> list[str]:
        """Return the backends of which no kernel ran."""
        ran = {name for (name, _), cells in self.cells.items() if set(cells.values()) - {NOT_PROVIDED}}
        return sorted({name for name, _ in self.cells} - ran)

    @property
    def ok(self) -> bool:
        failed = any(FAILED in cells.values() for cells in self.cells.values())
        return bool(self.cells) and not failed and not self.idle_backends()

    def __str__(self) -> str:
        parts = [self._describe(target) for target in sorted(self.cells)]
        parts += [f"Nothing ran on backend {name!r}." for name in self.idle_backends()]
        return "\n\n".join(parts)

    def _describe(self, target: tuple[str, str]) -> str:
        cells = self.cells[target]
        dtypes = sorted({dtype for _, dtype in cells}, key=_dtype_order)
        rows = [["op", *dtypes]]
        for op in sorted({op for op, _ in cells}):
            rows.append([op, *(cells.get((op, dtype), "-") for dtype in dtypes)])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        counts = Counter(cells.values())
        totals = ", ".join(f"{counts[status]} {status}" for status in (PASSED, FAILED, NOT_PROVIDED))
        lines = [f"Backend {target[0]!r} on {target[1]}: {totals}", ""]
        lines += ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        if reasons := self.reasons[target]:
            lines += ["", "Why some are not provided:"]
            lines += [f"  {reason}: {', '.join(sorted(ops))}" for reason, ops in reasons.items()]
        return "\n".join(lines)


def _dtype_order(name: str) -> tuple[int, str]:
    floats = ("float32", "float64", "float16", "bfloat16")
    return (floats.index(name) if name in floats else len(floats), name)
