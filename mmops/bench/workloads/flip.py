from mmops.bench.workload import Contest, Setup, workload
from mmops.bench.workloads._frames import against_opencv
from mmops.ops.flip import flip


@workload("flip/horizontal", cpu=0.8)
def horizontal(setup: Setup) -> Contest:
    return against_opencv(lambda x: flip(x, horizontal=True), lambda cv2, x: cv2.flip(x, 1))


@workload("flip/vertical", cpu=0.8)
def vertical(setup: Setup) -> Contest:
    return against_opencv(lambda x: flip(x, vertical=True), lambda cv2, x: cv2.flip(x, 0))


@workload("flip/both", cpu=0.8)
def both(setup: Setup) -> Contest:
    return against_opencv(lambda x: flip(x, True, True), lambda cv2, x: cv2.flip(x, -1))
