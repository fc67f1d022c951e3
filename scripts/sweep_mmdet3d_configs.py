"""Build every config that MMDetection3D ships, and give it one training step and one prediction on mmops.

    python -m scripts.sweep_mmdet3d_configs results.jsonl

Each result is appended to the file at once, and a second run goes on where the first stopped. Configs with
the same model are stepped once, on a small grid, small clouds and small images. Those that need TorchSparse,
MinkowskiEngine or a GPU are counted apart. Nothing is downloaded.
"""

from __future__ import annotations

from typing import Any

from mmengine import Config

from scripts import mmdet3d_models, mmdet_models, sweep

# isort: split
from scripts import mmdet3d_inputs


def try_model(model_config: Any, config: Config) -> sweep.Result:
    try:
        model = mmdet3d_models.build(model_config)
        mmdet_models.train_step(model, mmdet3d_inputs.batch(config, 2, training=True))
        mmdet_models.predict(model, mmdet3d_inputs.batch(config, 1, training=False))
    except Exception as error:
        return sweep.failure(error)
    return {"status": "passed"}


if __name__ == "__main__":
    package = sweep.Package("mmdet3d", mmdet3d_models.CONFIGS, mmdet3d_models.small_model, try_model)
    raise SystemExit(sweep.main(package, __doc__))
