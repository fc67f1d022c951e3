"""Draw the README's chart from the output of `mmops bench --json`: `python docs/chart.py FILE`."""

import json
import sys
from pathlib import Path

from matplotlib import pyplot

HEADLINES = {
    "roi_align/forward": "RoIAlign",
    "roi_align/train": "RoIAlign, training",
    "deform_roi_pool/forward": "DeformRoIPool (peer: plain RoIAlign)",
    "roi_pool/forward": "RoIPool",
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
}


def main() -> None:
    report = json.loads(Path(sys.argv[1]).read_text(encoding="utf-8"))
    results = {each["name"]: each for each in report["results"]}
    shown = [results[name] for name in HEADLINES]
    labels = [f"{each['ratio']:.3g}x {min(each['peers_ms'], key=each['peers_ms'].get)}" for each in shown]
    figure, axes = pyplot.subplots(figsize=(8, 5), layout="constrained")
    bars = axes.barh(list(HEADLINES.values()), [each["ratio"] - 1 for each in shown], left=1, color="#2a6f97")
    axes.bar_label(bars, labels, padding=4)
    axes.set(xscale="log", xlim=(1, 8 * max(each["ratio"] for each in shown)))
    axes.set_xlabel(f"times as fast as the peer named ({report['hardware']}, {report['threads']} threads)")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(Path(__file__).parent / "assets/speed.png", dpi=110)


if __name__ == "__main__":
    main()
