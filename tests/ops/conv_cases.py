"""Inputs and checks for the conv family's tests. A new backend goes in `OWN_BACKENDS`."""

import functools

import torch

from mmvto_fast import norm_conv
from mmvto_fast.ops.conv.api import Convolution
from mmvto_fast.ops.conv.reference import conv_formula, norm_conv_formula
from mmvto_fast.ops.conv.settings import Conv
from tests.support.accuracy import assert_right
from tests.support.devices import device_for

OWN_BACKENDS = ["triton", "cpu"]
BACKENDS = ["library", *OWN_BACKENDS]
FORMS = {"3x3": 3, "1x1": 1, "down": 2, "up": 2, "linear": None}  # and their kernels' sizes


def leaf(backend, dtype, *shape, spread=1.0, channels_last=True):
    x = (torch.randn(shape) * spread).to(device_for(backend), dtype)
    return (
        x.contiguous(memory_format=torch.channels_last) if len(shape) == 4 and channels_last else x
    ).requires_grad_()


def conv_inputs(
    backend, form, samples, inputs, outputs, height, width, dtype, epilogue=True, weight_channels_last=False
):
    """`height` and `width` are the smaller map's."""
    make, kernel = functools.partial(leaf, backend, dtype), FORMS[form]
    if form == "linear":
        x, weight = make(samples, height * width, inputs), make(outputs, inputs, spread=inputs**-0.5)
        return {"x": x, "weight": weight, "bias": make(outputs) if epilogue else None}
    before, after = (2 if form == name else 1 for name in ("down", "up"))
    channels = (inputs, outputs) if form == "up" else (outputs, inputs)
    return {
        "x": make(samples, inputs, height * before, width * before),
        "weight": make(*channels, kernel, kernel, spread=inputs**-0.5 / kernel, channels_last=weight_channels_last),
        "bias": make(outputs) if epilogue else None,
        "residual": make(samples, outputs, height * after, width * after) if epilogue else None,
    }


def convolution(backend, form, x, weight, bias=None, residual=None, dtype=None):
    """The result and its moments."""
    return Convolution.apply(x, weight, bias, residual, Conv(form, dtype or x.dtype, backend))


def assert_conv_right(backend, form, inputs, **options):
    formula = functools.partial(conv_formula, form)
    assert_right(lambda **given: convolution(backend, form, **given)[0], formula, inputs, **options)


def norm_conv_inputs(backend, kernel, samples, inputs, outputs, height, width, dtype):
    conv = conv_inputs(backend, f"{kernel}x{kernel}", samples, inputs, outputs, height, width, dtype)
    make = functools.partial(leaf, backend, dtype)
    norm = {"weight": make(inputs), "bias": make(inputs)} | {
        name: make(samples, inputs, spread=0.5) for name in ("scale", "shift")
    }
    return {
        "x": conv["x"],
        "conv_weight": conv["weight"],
        "conv_bias": conv["bias"],
        **norm,
        "residual": conv["residual"],
    }


def assert_norm_conv_right(backend, groups, inputs, **options):
    fused = functools.partial(norm_conv, num_groups=groups, backend=backend)
    assert_right(fused, functools.partial(norm_conv_formula, num_groups=groups), inputs, **options)
