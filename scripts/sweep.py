"""Running every config of a package once, with results that a later run resumes from."""

from __future__ import annotations

import argparse
import collections
import gc
import hashlib
import json
import os
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from mmengine import Config
from rich.progress import track

import mmops
from scripts.mmdet_models import as_in_a_runner

Result = dict[str, Any]

_MMOPS = str(Path(mmops.__file__).parent)


class Package(NamedTuple):
    """What differs between the sweeps.

    Attributes:
        small_model: Takes a config, and returns the config of the model to run.
        try_model: Takes that and the whole config, and returns a result with a "status".
        prepare: Runs once, in the temporary working folder.
    """

    scope: str
    configs: Path
    small_model: Callable[[Config], Any]
    try_model: Callable[[Any, Config], Result]
    prepare: Callable[[], None] = lambda: None


def failure(error: Exception) -> Result:
    frames = traceback.extract_tb(error.__traceback__)
    message = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
    status = "failed"
    if any(frame.filename.startswith(_MMOPS) for frame in frames):
        status = "failed in mmops"
    elif "NVIDIA driver" in message or "not compiled with CUDA" in message:
        status = "needs a GPU"
    elif isinstance(error, ImportError) or "install" in message or "mmpretrain." in message:
        status = "needs another package"
    where = [f"{Path(frame.filename).name}:{frame.lineno}" for frame in frames[-4:]]
    return {"status": status, "error": message, "where": where}


def _try_config(package: Package, name: str, by_model: dict[str, Result]) -> Result:
    try:
        config = Config.fromfile(package.configs / name, import_custom_modules=False)
        if "type" not in (config.get("model") or {}):
            return {"status": "has no model"}
        model = package.small_model(config)
    except Exception as error:
        return failure(error)
    digest = hashlib.sha256(json.dumps(model, sort_keys=True, default=repr).encode()).hexdigest()[:16]
    if digest not in by_model:
        start = time.process_time()
        by_model[digest] = {**package.try_model(model, config), "model": digest}
        by_model[digest]["seconds"] = round(time.process_time() - start, 1)
        gc.collect()  # Models hold cycles, and gigabytes can pile up between automatic collections.
    return by_model[digest]


def main(package: Package, description: str) -> int:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("results", type=Path, help="a file of JSON lines, to resume from and append to")
    parser.add_argument("--match", default="**/*.py", help="a glob below the package's configs folder")
    parser.add_argument("--retry", action="store_true", help="also run again what did not pass")
    options = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")

    paths = [path.relative_to(package.configs) for path in package.configs.glob(options.match)]
    names = sorted(path.as_posix() for path in paths if path.parts[0] != "_base_")
    if not names:
        parser.error(f"no config matches {options.match} in {package.configs}")
    lines = options.results.read_text().splitlines() if options.results.exists() else []
    results = {row["config"]: row for row in map(json.loads, lines)}
    if options.retry:
        results = {name: row for name, row in results.items() if row["status"] == "passed"}
    by_model = {row["model"]: row for row in results.values() if "model" in row}
    with (
        as_in_a_runner(package.scope),
        options.results.open("a") as file,
        tempfile.TemporaryDirectory() as folder,
    ):
        os.chdir(folder)
        package.prepare()
        gc.freeze()
        for name in track([name for name in names if name not in results], "Configs", transient=True):
            results[name] = {**_try_config(package, name, by_model), "config": name}
            print(json.dumps(results[name]), file=file, flush=True)

    rows = [results[name] for name in names]
    for row in rows:
        if "error" in row:
            print(f"{row['config']}: {row['status']}: {row['error']}")
    for status, count in collections.Counter(row["status"] for row in rows).most_common():
        distinct = {row["model"] for row in rows if row["status"] == status and "model" in row}
        print(f"{status}: {count} configs, {len(distinct)} distinct models")
    return int(any(row["status"] == "failed in mmops" for row in rows))
