"""Build every config that MMDetection ships, and give it one training step and one prediction on mmops.

    python -m scripts.sweep_mmdet_configs results.jsonl

Each result is appended to the file at once, and a second run goes on where the first stopped. Configs with
the same model are stepped once. Some need one of lap, motmetrics, mmpretrain, timm, fairscale, scikit-learn,
transformers and Detectron2; without it they are counted apart. Nothing is downloaded: BERT is a random one of
one layer.
"""

from __future__ import annotations

import importlib.util
from pathlib import Path
from typing import Any

import torch

from scripts import mmdet_models as models
from scripts import sweep

# Deep pyramids, top-k selections and fixed anchors fail on too small an image, so the size is raised in turn.
_SIZES = (64, 128, 300, 512)
_CLASSES = ("cat", "dog")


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


def write_bert() -> None:
    """transformers looks for a folder of a model's name before it looks online."""
    if importlib.util.find_spec("transformers") is None:
        return
    import transformers

    folder = Path("bert-base-uncased")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", ".", "?", *_CLASSES]
    transformers.logging.set_verbosity_error()
    config = transformers.BertConfig(vocab_size=len(words), num_hidden_layers=1)
    transformers.BertModel(config).save_pretrained(folder)
    (folder / "vocab.txt").write_text("\n".join(words))


def try_model(config: Any, whole_config: Any = None) -> sweep.Result:
    try:
        model = models.build(config)
    except Exception as error:
        return sweep.failure(error)
    # SAConv2d reflects two pixels at the border, here as in mmcv, which the smallest image does not leave it.
    for size in _SIZES[1:] if "'SAC'" in repr(config) else _SIZES:
        try:
            train, test = batches(model, size)
            if can_train(config):
                models.train_step(model, train)
            models.predict(model, test)
        except Exception as error:
            result = sweep.failure(error)
            # A larger image must not hide a fault of mmops, and cannot supply a missing attribute.
            if result["status"] != "failed" or isinstance(error, AttributeError):
                break
        else:
            return {"status": "passed", "size": size, "trained": can_train(config)}
    return result


def small_model(config: Any) -> Any:
    return models.made_small(models.without_downloads(config.model))


if __name__ == "__main__":
    raise SystemExit(
        sweep.main(sweep.Package("mmdet", models.CONFIGS, small_model, try_model, write_bert), __doc__)
    )
