import pytest
import torch


@pytest.fixture(autouse=True)
def nothing_compiled():
    torch.compiler.reset()


@pytest.fixture
def data_dependent_sizes():
    """Newer versions of torch take `fullgraph=True` to imply this setting."""
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=torch.__version__ < "2.11"):
        yield
