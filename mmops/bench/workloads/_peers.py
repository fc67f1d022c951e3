"""The peer of an op that no other library has."""

from typing import Any

from mmops import use_backend
from mmops.bench.workload import Call, Peer


def on_reference(call: Call) -> dict[str, Peer]:
    def pinned() -> Any:
        with use_backend("reference"):
            return call()

    return {"reference": Peer(lambda: pinned)}
