"""Train a pillar detector on synthetic LiDAR scans, and draw the cars that it finds in unseen ones."""

import argparse
from pathlib import Path

import torch
from PIL import Image, ImageDraw
from pillars import PillarDetector
from scans import FEWEST_POINTS, GROUND, REACH, Scan, random_scan
from torch import Tensor

import mmops
from mmops.ops import boxes_iou3d

_UNSEEN_SCANS = 50
_PANEL, _CAPTION = 480, 30  # Pixels.


def train(model: PillarDetector, iterations: int) -> None:
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-2, total_steps=iterations, pct_start=0.15)
    for iteration in range(1, iterations + 1):
        loss = model.loss([random_scan(), random_scan()])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        if iteration % 100 == 0:
            print(f"iteration {iteration} of {iterations}: loss {loss.item():.2f}")


def count_matches(found: Tensor, cars: Tensor) -> int:
    """Cars do not touch, so one box can't share half its volume with two."""
    centred = [
        torch.cat([each[:, :2], each[:, 2:3] + each[:, 5:6] / 2, each[:, 3:]], 1) for each in (found, cars)
    ]
    return int((boxes_iou3d(*centred) >= 0.5).any(0).sum())


def draw_from_above(scan: Scan, found: Tensor) -> Image.Image:
    """Draw at twice the size, so that shrinking smooths the lines."""
    panel = Image.new("RGB", (2 * _PANEL, 2 * _PANEL), "#10141c")
    pen = ImageDraw.Draw(panel)

    def pixels(places: Tensor) -> list[list[float]]:
        return ((torch.view_as_real(places.conj().resolve_conj()) / REACH + 1) * _PANEL).tolist()

    places = pixels(torch.complex(scan.points[:, 0], scan.points[:, 1]))
    for (x, y), height in zip(places, scan.points[:, 2].tolist(), strict=True):
        pen.ellipse((x - 2, y - 2, x + 2, y + 2), "white" if height > GROUND + 0.1 else "#4a5568")
    for boxes, colour, width in ((scan.cars, "orange", 3), (found, "lime", 4)):
        for x, y, _, length, breadth, _, yaw in boxes:
            signs = torch.tensor([[1, 1], [1, -1], [-1, -1], [-1, 1], [1, 1]]) / 2
            outline = torch.complex(signs[:, 0] * length, signs[:, 1] * breadth) * (1j * yaw).exp()
            pen.line([tuple(each) for each in pixels(outline + torch.complex(x, y))], colour, width)
    return panel.resize((_PANEL, _PANEL), Image.Resampling.LANCZOS)


def draw(scans: list[Scan], found: list[Tensor], path: Path) -> None:
    picture = Image.new("RGB", (len(scans) * (_PANEL + 4) - 4, _PANEL + _CAPTION))
    for at, panel in enumerate(map(draw_from_above, scans, found)):
        picture.paste(panel, (at * (_PANEL + 4), _CAPTION))
    pen = ImageDraw.Draw(picture)
    title = f"Unseen synthetic LiDAR scans from above, {2 * REACH:.0f} m a side"
    for left, text, colour in (
        (8, title, "white"),
        (_PANEL + 12, "true cars", "orange"),
        (_PANEL + 100, "detected", "lime"),
    ):
        pen.text((left, 6), text, colour, font_size=16)
    path.parent.mkdir(parents=True, exist_ok=True)
    picture.quantize(128, Image.Quantize.FASTOCTREE).save(path)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--iterations", type=int, default=600)
    parser.add_argument("--output", type=Path, default=Path("work_dirs/cars"), help="a folder")
    options = parser.parse_args()
    if options.iterations < 10:
        parser.error("--iterations must be at least 10")

    mmops.set_fallback("error")
    torch.manual_seed(0)
    unseen, model = [random_scan() for _ in range(_UNSEEN_SCANS)], PillarDetector()
    train(model, options.iterations)
    found = [model.eval().detect(scan.points) for scan in unseen]
    hits = sum(count_matches(boxes, scan.cars) for boxes, scan in zip(found, unseen, strict=True))
    cars, detections = sum(len(scan.cars) for scan in unseen), sum(map(len, found))
    draw(unseen[:2], found[:2], options.output / "cars.png")

    print(f"\nThe scans are synthetic. A car counts if {FEWEST_POINTS} points or more lie on it.")
    print("A match has a 3D IoU of 0.5 or more.")
    print(f"recall {hits / cars:.1%} ({hits} of {cars} cars in {len(unseen)} unseen scans)", end=", ")
    print(f"precision {hits / max(detections, 1):.1%}")
    print(f"picture: {options.output / 'cars.png'}")
    return 0 if hits >= 0.9 * cars else 1


if __name__ == "__main__":
    raise SystemExit(main())
