"""Inputs for the norm tests."""

from functools import partial

import torch

from mmvto_fast import film_group_norm
from mmvto_fast.ops.norm.reference import film_group_norm_formula
from tests.support.accuracy import assert_right
from tests.support.devices import backends, device_for

FUSED_BACKENDS = backends("cpu", "triton", "cuda")
PARAMETERS = ("weight", "bias", "scale", "shift", "pre_bias")


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


MEMORY_FORMATS = {"channels_last": channels_last, "contiguous": torch.Tensor.contiguous}


def norm_inputs(
    backend, x, dtype=torch.float32, memory_format="channels_last", parameters=PARAMETERS, parameter_dtype=None
):
    """Leaves for `x`, which is a tensor or a shape, and for random `parameters`."""
    x = x if torch.is_tensor(x) else torch.randn(x) * 1.5 + 0.5
    device = device_for(backend)
    inputs = {"x": MEMORY_FORMATS[memory_format](x).to(device, dtype)}
    for name in parameters:
        values = torch.randn(x.shape[1] if name in ("weight", "bias") else x.shape[:2]) * 0.5 + (name == "weight")
        inputs[name] = values.to(device, parameter_dtype or dtype)
    return {name: tensor.requires_grad_() for name, tensor in inputs.items()}


def assert_norm_right(backend, inputs, groups, activation="silu", **options):
    settings = {"num_groups": groups, "activation": activation}
    fused = partial(film_group_norm, backend=backend, **settings)

    def formula(x, **parameters):
        # PyTorch's contiguous kernel is its more exact one, so it sets the stricter limit.
        return film_group_norm_formula(x.contiguous(), **parameters, **settings)

    assert_right(fused, formula, inputs, **options)
