import pytest
import torch

import mmops


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", "reference"])
def host_backend(request):
    with mmops.use_backend(request.param):
        yield request.param
