import numpy as np
import pytest

import mmops
from mmops.ops import nms_match
from tests.ops.plain_boxes import draw, iou


def oracle(boxes, scores, threshold):
    waiting, groups = sorted(range(len(boxes)), key=lambda at: -scores[at]), []
    while waiting:
        first, *rest = waiting
        groups.append([first, *[at for at in rest if iou(boxes[first], boxes[at]) >= threshold]])
        waiting = [at for at in rest if at not in groups[-1]]
    return groups


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize("seed", range(20))
def test_equals_a_plain_loop_on_arrays(backend, seed):
    (boxes, scores), threshold = draw(seed, 600 if seed == 0 else None), [0.3, 0, 0.6, 1, 0.1][seed % 5]
    with mmops.use_backend(backend):
        groups = nms_match(np.column_stack([boxes, scores]), threshold)
    assert all(isinstance(group, np.ndarray) and group.dtype == np.int64 for group in groups)
    assert [group.tolist() for group in groups] == oracle(boxes.tolist(), scores.tolist(), threshold)
