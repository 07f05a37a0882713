import pytest
import torch
import toy_plugin
from absent_server.platforms import current_platform

toy_plugin.core_count()


@pytest.fixture(autouse=True)
def clean_up():
    yield
    if current_platform.has_cache():
        current_platform.empty_cache()


@pytest.fixture(scope="module")
def width():
    return 32


@pytest.fixture
def x(width):
    return torch.randn(4, width)
