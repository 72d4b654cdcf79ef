"""The residual sum that gathers the next norm's moments."""

import pytest
import torch

from mmvto_fast.bench.check import ERROR_LIMITS, relative_error
from mmvto_fast.ops.norm.api import add_with_moments
from tests.ops.norm_cases import MEMORY_FORMATS, norm_inputs
from tests.support.devices import DTYPES

pytestmark = [pytest.mark.usefixtures("poisoned_outputs"), pytest.mark.parametrize("backend", ["triton", "cpu"])]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("memory_format", MEMORY_FORMATS)
@pytest.mark.parametrize("mean", [0, 100])
def test_the_sum_and_its_moments(backend, dtype, memory_format, mean):
    inputs = norm_inputs(backend, torch.randn(2, 24, 31, 17) + mean, dtype, memory_format, ["bias"])
    other = torch.randn_like(inputs["x"])
    total, moments = add_with_moments(inputs["x"].detach(), other, inputs["bias"].detach(), backend)
    assert torch.equal(total, (inputs["x"].float() + (other.float() + inputs["bias"].float()[:, None, None])).to(dtype))
    variance, channel_mean = torch.var_mean(total.double(), (2, 3), correction=0)
    assert relative_error(moments[0], channel_mean) <= ERROR_LIMITS[torch.float32]
    assert relative_error(moments[1], variance) <= ERROR_LIMITS[torch.float32]
