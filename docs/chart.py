"""Draw the README's chart from the output of `mmops bench --json`: `python docs/chart.py FILE`.

It has the headline workloads, and every one that mmops loses.
"""

import json
import sys
from pathlib import Path

from matplotlib import pyplot

HEADLINES = {
    "roi_align/forward": "RoIAlign",
    "roi_align/train": "RoIAlign, training",
    "deform_roi_pool/forward": "DeformRoIPool (peer: plain RoIAlign)",
    "roi_pool/forward": "RoIPool",
    "pyramid_roi_align/forward": "RoIAlign over an FPN (peer: mmops)",
    "nms/1000": "NMS, 1,000 boxes",
    "nms/10000": "NMS, 10,000 boxes",
    "batched_nms/10000": "Batched NMS, 80 classes",
    "modulated_deform_conv2d/forward": "DCNv2",
    "modulated_deform_conv2d/train": "DCNv2, training",
    "multi_scale_deform_attn/forward": "Deformable attention",
    "sigmoid_focal_loss/train": "Focal loss, training",
    "box_iou_rotated/1000": "Rotated IoU",
    "furthest_point_sample/room": "Furthest point sampling",
    "ball_query/room": "Ball query",
    "voxelization/second": "Voxelization, SECOND",
    "sparse_convolution/subm16": "Sparse convolution, 16 channels",
    "sparse_convolution/subm64": "Sparse convolution, 64 channels",
    "convex_iou/reppoints": "Convex IoU",
    "transformers/deformable_detr": "Transformers' Deformable DETR",
    "torchvision/mask_rcnn": "torchvision's Mask R-CNN",
}


def main() -> None:
    report = json.loads(Path(sys.argv[1]).read_text(encoding="utf-8"))
    results = {each["name"]: each for each in report["results"]}
    # Host time is no race: its peer is only a yardstick.
    lost = [name for name, each in results.items() if each["ratio"] < 1 and not name.startswith("host_time")]
    shown = [results[name] for name in dict.fromkeys([*HEADLINES, *lost])]
    ratios = [each["ratio"] for each in shown]
    labels = [f"{each['ratio']:.3g}x {min(each['peers_ms'], key=each['peers_ms'].get)}" for each in shown]
    figure, axes = pyplot.subplots(figsize=(8, 1 + len(shown) / 4), layout="constrained")
    bars = axes.barh(
        [HEADLINES.get(each["name"], each["name"]) for each in shown],
        [abs(ratio - 1) for ratio in ratios],
        left=[min(ratio, 1) for ratio in ratios],
        color=["#2a6f97" if ratio >= 1 else "#c8553d" for ratio in ratios],
    )
    axes.bar_label(bars, labels, padding=4)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.margins(y=0.01)
    axes.set(xscale="log", xlim=(0.8 * min(ratios), 10 * max(ratios)))
    axes.set_xlabel(f"times as fast as the peer named ({report['hardware']}, {report['threads']} threads)")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(Path(__file__).parent / "assets/speed.png", dpi=110)


if __name__ == "__main__":
    main()
