import jax
import pytest

from specjax_kernels import select_backend

PLATFORM = jax.default_backend()
NAMES = ["reference", PLATFORM, *(["gpu-interpreted", "tpu-interpreted"] if PLATFORM == "cpu" else [])]


@pytest.fixture(scope="module", params=NAMES)
def backend(request):
    return select_backend(request.param)
