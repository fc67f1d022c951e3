"""Run a script or a module with the `cuda` backend emulated. It serves CPU tensors while it is pinned.

python -m tests.cuda.emulator SCRIPT [ARGUMENT ...]
python -m tests.cuda.emulator -m mmops check cuda roi_align
"""

import runpy
import sys
from pathlib import Path

from tests.cuda.emulator import emulated

with emulated():
    match sys.argv[1:]:
        case ["-m", module, *arguments]:
            sys.argv = [module, *arguments]
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case [script, *arguments] if not script.startswith("-"):
            sys.argv = [script, *arguments]
            sys.path.insert(0, str(Path(script).parent))
            runpy.run_path(script, run_name="__main__")
        case _:
            sys.exit(__doc__)
