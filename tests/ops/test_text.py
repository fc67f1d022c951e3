"""`contour_expand` and `pixel_group`."""

import collections

import numpy as np
import pytest
import torch

from mmops.ops import contour_expand, pixel_group


def flooded(labels, seeds, may_join):
    labels, queue = labels.copy(), collections.deque(map(tuple, np.argwhere(seeds & (labels > 0))))
    while queue:
        y, x = queue.popleft()
        for near in ((y, x + 1), (y - 1, x), (y, x - 1), (y + 1, x)):
            inside = 0 <= near[0] < labels.shape[0] and 0 <= near[1] < labels.shape[1]
            if inside and labels[near] == 0 and may_join(near, labels[y, x]):
                labels[near] = labels[y, x]
                queue.append(near)
    return labels


def some_labels(draw):
    return (draw.integers(1, 6, (12, 14)) * (draw.random((12, 14)) < 0.08)).astype(np.int32)


@pytest.mark.parametrize("seed", range(8))
def test_contour_expand_against_a_queue(host_backend, seed):
    draw = np.random.default_rng(seed)
    labels, masks = some_labels(draw), draw.random((12, 14)) < np.array([0.9, 0.7, 0.5, 0.1])[:, None, None]
    expected = labels * (np.bincount(labels.ravel())[labels] >= 2)
    for mask in masks[2::-1]:
        expected = flooded(expected, True, lambda near, _, mask=mask: mask[near])
    assert contour_expand(masks.astype(np.uint8), labels, 2, 5) == expected.tolist()


@pytest.mark.parametrize("seed", range(8))
def test_pixel_group_against_a_queue(host_backend, seed):
    draw = np.random.default_rng(seed)
    labels, (score, mask, contour) = some_labels(draw), draw.random((3, 12, 14), np.float32)
    embedding = draw.normal(size=(2, 12, 14)).astype(np.float32).transpose(1, 2, 0)

    def may_join(near, label):
        return mask[near] < 0.9 and np.linalg.norm(embedding[near] - embedding[labels == label].mean(0)) < 1.7

    grown = flooded(labels, contour < 0.8, may_join)
    groups = pixel_group(score, mask < 0.9, embedding, labels, (contour < 0.8).astype(np.uint8), 7, 1.7)
    assert len(groups) == 7 and groups[0] == groups[6] == [0, 0]
    for label in np.unique(labels)[1:]:
        points = np.argwhere(grown == label)[:, ::-1]
        assert groups[label] == pytest.approx([score[grown == label].mean(), len(points), *points.ravel()])


def test_a_gap_in_a_smaller_mask_holds_a_label_back():
    labels, masks = torch.tensor([[1, 0, 0, 0, 0, 0, 2]]), torch.ones(3, 1, 7, dtype=torch.uint8)
    assert contour_expand(masks, labels, 0, 2) == [[1, 1, 1, 1, 2, 2, 2]]
    masks[1, 0, 1] = 0
    assert contour_expand(masks, labels, 0, 2) == [[1, 1, 2, 2, 2, 2, 2]]


def test_a_pixel_at_the_threshold_stays_out():
    labels, embedding = torch.tensor([[1, 0, 0, 0, 2]]), torch.tensor([[0, 0.5, 1, 2.5, 3]])[..., None]
    score = torch.tensor([[1, 0.5, 0.5, 0.25, 0.75]])
    groups = pixel_group(score, score > 0, embedding, labels, labels, 3, 1)
    assert groups == [[0, 0], [0.75, 2, 0, 0, 1, 0], [0.5, 2, 3, 0, 4, 0]]


def test_no_pixels_and_a_label_too_large():
    assert contour_expand(np.zeros((2, 0, 3), np.uint8), np.zeros((0, 3), np.int32), 0, 1) == []
    labels, ones = torch.tensor([[3, 0]]), torch.ones(1, 2)
    with pytest.raises(ValueError, match="from 0 to 2, by kernel_num, got 3"):
        contour_expand(torch.ones(2, 1, 2), labels, 0, 2)
    with pytest.raises(ValueError, match="from 0 to 2, by kernel_region_num, got 3"):
        pixel_group(ones, ones, ones[..., None], labels, ones, 3, 1.0)
