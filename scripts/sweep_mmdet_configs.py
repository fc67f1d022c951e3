"""Build every config that MMDetection ships, and give it one training step and one prediction on mmops.

    python -m scripts.sweep_mmdet_configs results.jsonl

Each result is appended to the file at once, and a second run goes on where the first stopped. Configs with
the same model are stepped once. Some need one of lap, motmetrics, mmpretrain, timm, fairscale, scikit-learn,
transformers and Detectron2; without it they are counted apart. Nothing is downloaded: BERT is a random one of
one layer.
"""

from __future__ import annotations

import argparse
import collections
import gc
import hashlib
import importlib.util
import json
import os
import tempfile
import time
import traceback
import warnings
from pathlib import Path
from typing import Any

import torch
from rich.progress import track

import mmops
from scripts import mmdet_models as models

# Deep pyramids, top-k selections and fixed anchors fail on too small an image, so the size is raised in turn.
_SIZES = (64, 128, 300, 512)
_CLASSES = ("cat", "dog")
_MMOPS = str(Path(mmops.__file__).parent)


def can_train(config: Any) -> bool:
    """Zero-shot configs set up no loss, and a SORT tracker's parts are trained from their own configs."""
    if config["type"] == "GLIP":
        return "loss_bbox" in config["bbox_head"]
    if config["type"] == "GroundingDINO":
        return config.get("train_cfg") is not None
    return config["type"] not in ("DeepSORT", "StrongSORT")


def batches(model: torch.nn.Module, size: int) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return a batch to train on and one to predict."""
    kinds = {kind.__name__ for kind in type(model).__mro__}
    if "BaseMOTModel" in kinds:
        train = models.images if kinds & {"ByteTrack", "OCSORT"} else models.video
        return train(2, size, size), models.video(2, size, size)
    if "BaseReID" in kinds:
        return models.people(256, 128), models.people(256, 128)  # Its head takes only this size.
    train, test = models.images(2, size, size), models.images(1, size, size)
    for sample in (*train["data_samples"], *test["data_samples"]):
        sample.set_metainfo({"text": _CLASSES, "custom_entities": True, "dataset_mode": "OD"})
        if "FastRCNN" in kinds:
            sample.proposals = sample.gt_instances.new(bboxes=sample.gt_instances.bboxes + 1)
    if "SemiBaseDetector" in kinds:
        branches = {name: models.images(1, size, size) for name in ("sup", "unsup_teacher", "unsup_student")}
        train = {key: {name: batch[key] for name, batch in branches.items()} for key in train}
    return train, test


def write_bert(folder: Path) -> None:
    """transformers looks for a folder of a model's name before it looks online."""
    import transformers

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", ".", "?", *_CLASSES]
    transformers.logging.set_verbosity_error()
    config = transformers.BertConfig(vocab_size=len(words), num_hidden_layers=1)
    transformers.BertModel(config).save_pretrained(folder)
    (folder / "vocab.txt").write_text("\n".join(words))


def try_model(config: Any) -> dict[str, Any]:
    try:
        model = models.build(config)
    except Exception as error:
        return _failure(error)
    # SAConv2d reflects two pixels at the border, here as in mmcv, which the smallest image does not leave it.
    for size in _SIZES[1:] if "'SAC'" in repr(config) else _SIZES:
        try:
            train, test = batches(model, size)
            if can_train(config):
                models.train_step(model, train)
            models.predict(model, test)
        except Exception as error:
            result = _failure(error)
            # A larger image must not hide a fault of mmops, and cannot supply a missing attribute.
            if result["status"] != "failed" or isinstance(error, AttributeError):
                break
        else:
            return {"status": "passed", "size": size, "trained": can_train(config)}
    return result


def _failure(error: Exception) -> dict[str, Any]:
    frames = traceback.extract_tb(error.__traceback__)
    message = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
    status = "failed"
    if any(frame.filename.startswith(_MMOPS) for frame in frames):
        status = "failed in mmops"
    elif isinstance(error, ImportError) or "install" in message or "mmpretrain." in message:
        status = "needs another package"
    where = [f"{Path(frame.filename).name}:{frame.lineno}" for frame in frames[-4:]]
    return {"status": status, "error": message, "where": where}


def try_config(name: str, by_model: dict[str, dict[str, Any]]) -> dict[str, Any]:
    try:
        config = models.load_config(name)
        if "type" not in (config.get("model") or {}):
            return {"status": "has no model"}
        model = models.made_small(models.without_downloads(config.model))
    except Exception as error:
        return _failure(error)
    digest = hashlib.sha256(json.dumps(model, sort_keys=True, default=repr).encode()).hexdigest()[:16]
    if digest not in by_model:
        start = time.process_time()
        by_model[digest] = {**try_model(model), "model": digest}
        by_model[digest]["seconds"] = round(time.process_time() - start, 1)
        gc.collect()  # Models hold cycles, and gigabytes can pile up between automatic collections.
    return by_model[digest]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("results", type=Path, help="a file of JSON lines, to resume from and append to")
    parser.add_argument("--match", default="**/*.py", help="a glob below MMDetection's configs folder")
    parser.add_argument("--retry", action="store_true", help="also run again what did not pass")
    options = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")

    paths = [path.relative_to(models.CONFIGS) for path in models.CONFIGS.glob(options.match)]
    names = sorted(path.as_posix() for path in paths if path.parts[0] != "_base_")
    if not names:
        parser.error(f"no config matches {options.match} in {models.CONFIGS}")
    lines = options.results.read_text().splitlines() if options.results.exists() else []
    results = {row["config"]: row for row in map(json.loads, lines)}
    if options.retry:
        results = {name: row for name, row in results.items() if row["status"] == "passed"}
    by_model = {row["model"]: row for row in results.values() if "model" in row}
    with models.as_in_a_runner(), options.results.open("a") as file, tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        if importlib.util.find_spec("transformers"):
            write_bert(Path("bert-base-uncased"))
        gc.freeze()
        for name in track([name for name in names if name not in results], "Configs", transient=True):
            results[name] = {**try_config(name, by_model), "config": name}
            print(json.dumps(results[name]), file=file, flush=True)

    rows = [results[name] for name in names]
    for row in rows:
        if "error" in row:
            print(f"{row['config']}: {row['status']}: {row['error']}")
    for status, count in collections.Counter(row["status"] for row in rows).most_common():
        distinct = {row["model"] for row in rows if row["status"] == status and "model" in row}
        print(f"{status}: {count} configs, {len(distinct)} distinct models")
    return int(any(row["status"] == "failed in mmops" for row in rows))


if __name__ == "__main__":
    raise SystemExit(main())
