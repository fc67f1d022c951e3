"""Feed a photo through crop, flip and colour conversion in DataLoader workers into `deform_roi_pool`.

    pip install ".[demo]"
    python examples/layouts.py stages.png

It draws a row for each sample and a column for each stage. The ops find the axes by their names.
"""

import argparse

import torch
from PIL import Image, ImageDraw
from skimage import data
from torch.utils.data import DataLoader, Dataset

import mmops
from mmops.layout import LayoutTensor
from mmops.ops import convert_color, deform_roi_pool, flip, python_function, ssd_random_crop, transpose

NAMES, COLOURS = ("face", "shuttle", "helmet"), ("yellow", "cyan", "lime")
BOXES = torch.tensor([[0.30, 0.04, 0.58, 0.37], [0.69, 0.00, 0.92, 0.57], [0.54, 0.67, 1.00, 1.00]])
BINS, CELL, CAPTION = 24, 220, 22


class Augmented(Dataset):
    """Random views of NASA's portrait of Eileen Collins, which comes with scikit-image."""

    def __init__(self, length):
        self.photo, self.length = LayoutTensor(data.astronaut(), "HWC"), length

    def __len__(self):
        return self.length

    def __getitem__(self, at):
        labels = torch.arange(len(BOXES))
        crop, boxes, kept = ssd_random_crop(self.photo, BOXES, labels, torch.Generator().manual_seed(at))
        mirrored = flip(crop, horizontal=True)
        mirrored_boxes = torch.stack([1 - boxes[:, 2], boxes[:, 1], 1 - boxes[:, 0], boxes[:, 3]], dim=1)
        return {
            "photo": (self.photo, BOXES, labels),
            "crop": (crop, boxes, kept),
            "flip": (mirrored, mirrored_boxes, kept),
            "YCbCr": (convert_color(mirrored, "RGB", "YCbCr"), mirrored_boxes, kept),
        }


def pool(maps, boxes):
    """Pool each box from a batch of one image, with offsets that bend its rows into a wave."""
    width, height = (maps.shape[maps.layout.find(letter)] for letter in "WH")
    rois = torch.cat([torch.zeros(len(boxes), 1), boxes * torch.tensor([width, height] * 2)], dim=1)
    offset = torch.zeros(len(boxes), 2, BINS, BINS)
    offset[:, 0] = 0.5 * torch.linspace(0, 2 * torch.pi, BINS).sin()[:, None]
    centred = python_function(lambda x: x - 128.0, maps)  # A bin that leaves the map is 0, and so gray.
    return deform_roi_pool(centred, rois, offset, BINS)


def tile(caption, image, boxes=(), labels=()):
    """Draw an image of any axis order under its caption."""
    picture = Image.fromarray(transpose(image, "HWC").data.numpy())
    scale = (CELL - 8) / max(picture.size)
    picture = picture.resize(
        [round(side * scale) for side in picture.size], Image.NEAREST if scale > 2 else None
    )
    for box, label in zip(boxes, labels, strict=True):
        corners = box * (torch.tensor(picture.size * 2) - 1)
        ImageDraw.Draw(picture).rectangle(corners.tolist(), outline=COLOURS[label], width=2)
    cell = Image.new("RGB", (CELL, CELL + CAPTION), "white")
    cell.paste(picture, (4, CAPTION))
    ImageDraw.Draw(cell).text((4, 4), caption, fill="black", font_size=13)
    return cell


def draw_row(stages):
    tiles = []
    for name, (images, boxes, labels) in stages.items():
        caption = f"{name}: {images.layout} {tuple(images.shape)}"
        tiles.append(tile(caption, LayoutTensor(images.data[0], images.layout[1:]), boxes[0], labels[0]))
    maps, boxes, labels = stages["YCbCr"]
    pooled = pool(maps, boxes[0])
    print(f"{maps.layout} {tuple(maps.shape)} -> {pooled.layout} {tuple(pooled.shape)}")
    colours = convert_color(
        mmops.convert(python_function(lambda x: x + 128, pooled), torch.uint8), "YCbCr", "RGB"
    )
    for patch, label in zip(colours.data, labels[0], strict=True):
        tiles.append(tile(f"pooled {NAMES[label]}, back in RGB", LayoutTensor(patch, colours.layout[1:])))
    return tiles


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("output", nargs="?", default="stages.png", help="the picture to write")
    output = parser.parse_args().output
    loader = DataLoader(Augmented(4), num_workers=2, collate_fn=mmops.parallel.collate)
    rows = [draw_row(stages) for stages in loader]
    sheet = Image.new("RGB", (CELL * max(map(len, rows)), (CELL + CAPTION) * len(rows)), "white")
    for y, row in enumerate(rows):
        for x, cell in enumerate(row):
            sheet.paste(cell, (x * cell.width, y * cell.height))
    sheet.save(output)
    print(f"wrote {output}")


if __name__ == "__main__":
    main()
