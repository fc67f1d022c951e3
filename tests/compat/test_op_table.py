import importlib
import re
from pathlib import Path

from mmops.compat.mmcv.names import SUBMODULES

GUIDE = Path(__file__).parents[2] / "docs" / "migration.md"


def is_missing(module, name):
    try:
        getattr(importlib.import_module(module), name)()
    except NotImplementedError as error:
        return "mmops does not have" in str(error)
    except TypeError:  # A real op wants arguments.
        pass
    return False


def test_the_guide_lists_what_is_here_and_what_is_not(installed):
    section = GUIDE.read_text(encoding="utf-8").split("## mmcv's ops")[1].split("\n## ")[0]
    listed = {
        f"mmcv.ops.{submodule}": tuple(sorted(re.findall(r"`(\w+)`", cell)) for cell in cells)
        for submodule, *cells in re.findall(r"^\| `(\w+)` \|(.*)\|(.*)\|$", section, re.M)
    }
    actual = {
        module: tuple(
            sorted(n for n in names if is_missing(module, n) == missing) for missing in (False, True)
        )
        for module, names in SUBMODULES.items()
        if module.startswith("mmcv.ops")
    }
    assert listed == actual
