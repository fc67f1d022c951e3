"""Train a detector on the upper half of a photograph of coins, and find the coins in the lower half."""

import argparse
from pathlib import Path

import torch
from coins import SPLIT_ROW, RandomCrops, load_halves
from detector import Detector
from mmengine.dataset import pseudo_collate
from mmengine.runner import Runner, set_random_seed
from PIL import Image, ImageDraw
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

import mmops
from mmops.ops import bbox_overlaps


class Backends(TorchDispatchMode):
    """Notes the backend of each mmops op that is called inside the `with` block."""

    def __init__(self) -> None:
        super().__init__()
        self.by_op: dict[str, str | None] = {}

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function.overloadpacket.__name__
        if function.namespace == "mmops":
            public_args = (*args[:3], {"iou_threshold": args[3]}) if name == "batched_nms" else args
            self.by_op[name] = mmops.explain(name, *public_args).backend
        return function(*args, **kwargs or {})


def train(model: Detector, crops: RandomCrops, iterations: int, folder: Path) -> None:
    Runner(
        model,
        work_dir=str(folder),
        train_dataloader=torch.utils.data.DataLoader(crops, batch_size=8, collate_fn=pseudo_collate),
        train_cfg={"by_epoch": False, "max_iters": iterations},
        optim_wrapper={"optimizer": {"type": "AdamW", "lr": 3e-3}},
        param_scheduler={"type": "CosineAnnealingLR", "by_epoch": False},
        default_hooks={"checkpoint": None, "logger": {"type": "LoggerHook", "interval": 100}},
        log_processor={"by_epoch": False},
        randomness={"seed": 0},
    ).train()


def draw(photo: Tensor, trained_on: Tensor, found: Tensor, path: Path) -> None:
    picture = Image.fromarray((photo[0] * 255).round().byte().numpy()).convert("RGB")
    picture = picture.resize((2 * picture.width, 2 * picture.height), Image.Resampling.LANCZOS)
    pen = ImageDraw.Draw(picture, "RGBA")
    pen.rectangle((0, 0, picture.width, 2 * SPLIT_ROW), fill=(0, 0, 0, 90))
    for box in (2 * trained_on).tolist():
        pen.rectangle(box, outline="deepskyblue", width=2)
    for x1, y1, x2, y2, score in found.tolist():
        box = [2 * x1, 2 * (y1 + SPLIT_ROW), 2 * x2, 2 * (y2 + SPLIT_ROW)]
        pen.rectangle(box, outline="lime", width=3)
        pen.text((box[0], box[1] - 16), f"{score:.2f}", fill="lime", font_size=13)
    pen.text((8, 6), "trained on these (boxes by segmentation)", fill="deepskyblue", font_size=16)
    pen.text((8, picture.height - 22), "detected in the unseen half", fill="lime", font_size=16)
    picture.save(path)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--iterations", type=int, default=1500)
    parser.add_argument("--output", type=Path, default=Path("work_dirs/coins"), help="a folder")
    options = parser.parse_args()

    mmops.set_fallback("error")
    set_random_seed(0)
    (upper, upper_boxes), (lower, lower_boxes) = load_halves()
    model, crops = Detector(), RandomCrops(upper, upper_boxes)
    train(model, crops, options.iterations, options.output)

    with torch.no_grad(), Backends() as backends:
        crops[0]  # Cropping is an op too.
        found = model.cpu().eval()([lower])[0]
        iou = bbox_overlaps(found[:, :4], lower_boxes)
    hits = int((iou >= 0.5).any(0).sum())  # The coins are too far apart for one box to match two.
    recall, precision = hits / len(lower_boxes), hits / max(len(found), 1)
    draw(torch.cat([upper, lower], dim=1), upper_boxes, found, options.output / "coins.png")

    print("\nThe true boxes come from segmenting the photograph. A match has an IoU of 0.5 or more.")
    print(f"recall {recall:.0%} ({hits} of {len(lower_boxes)} unseen coins), precision {precision:.0%}")
    for op, backend in sorted(backends.by_op.items()):
        print(f"{op} ran on {backend}")
    print(f"picture: {options.output / 'coins.png'}")
    return 0 if recall >= 0.9 else 1


if __name__ == "__main__":
    raise SystemExit(main())
