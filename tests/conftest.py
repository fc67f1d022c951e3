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


@pytest.fixture(params=["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
def model_device(request):
    """Where a whole model runs."""
    return request.param
