import jax
import pytest

from specjax_kernels import select_backend


@pytest.fixture(scope="module", params=["reference", "cpu"])
def backend(request):
    if request.param == "cpu" and jax.default_backend() != "cpu":
        pytest.skip("the C++ kernels need the CPU platform")
    return select_backend(request.param)
