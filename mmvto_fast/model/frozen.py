"""A model that will not be trained: its weights are cast and laid out once, not in every call."""

import copy
import hashlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from mmvto_fast.model.conditions import GARMENT_KINDS
from mmvto_fast.model.synthetic import random_batch
from mmvto_fast.model.udit import UDiT
from mmvto_fast.nn.execution import is_plain
from mmvto_fast.nn.fused import ROUNDED_WEIGHTS
from mmvto_fast.ops.torch_internals import forward_hooks

# Layers on one vector a sample, which the fused path runs in their weights' precision.
_KEPT_PRECISE = {"film", "modulation", "token_kv", "time_embedding", "layout_embeddings"}
_CALIBRATION_TIMES, _CALIBRATION_TOKENS = (0.02, 0.35, 0.65, 0.98), 4  # tokens on each side
_FINGERPRINT_VALUES = 256  # from each tensor


def frozen_copy(model: UDiT, dtype: torch.dtype, device: torch.device) -> UDiT:
    """Gives what `model` gives under autocast to `dtype`, and needs no gradients.

    It has the model's adapters and patches, and shares its forward hooks and its unchanged weights.
    """
    copies: dict[int, Any] = {}  # what `deepcopy` takes in place of each object
    layers = set(map(id, model.modules()))
    for path, layer in model.named_modules():
        for name, parameter in layer.named_parameters(recurse=False):
            value = parameter.detach()
            if is_quantised(value) or not value.is_floating_point():
                value = value.to(device)
            elif name == "weight" and _is_plain(layer, nn.Conv2d, nn.ConvTranspose2d):
                value = value.to(device, dtype, memory_format=torch.channels_last)
            elif name == "weight" and _is_plain(layer, nn.Linear) and _KEPT_PRECISE.isdisjoint(path.split(".")):
                value = value.to(device, dtype)
            else:
                value = value.to(device, torch.float32)
            copies[id(parameter)] = nn.Parameter(value, requires_grad=False)
        # Pruning leaves a weight with a history, which cannot be copied. Its hook computes it again at each call.
        copies |= {id(x): x.detach() for x in vars(layer).values() if isinstance(x, Tensor) and x.grad_fn}
        for hook in forward_hooks(layer):
            if id(getattr(hook, "__self__", hook)) not in layers:  # else a recorder would write to a copy of itself
                copies[id(hook)] = hook
    frozen = copy.deepcopy(model, copies).eval()
    for layer in frozen.modules():
        for name, buffer in list(layer.named_buffers(recurse=False)):
            setattr(layer, name, buffer.to(device))
        if isinstance(layer, nn.Linear) and is_quantised(layer.weight):
            layer.forward = partial(_quantised_forward, layer, layer.forward)  # type: ignore[method-assign]
        vars(layer).pop(ROUNDED_WEIGHTS, None)  # if the model was frozen already
    if frozen.execution.quantize == "all" and frozen.execution.is_fused:
        _round_weights(frozen, dtype, device)
    return frozen


@torch.no_grad()
def _round_weights(model: UDiT, dtype: torch.dtype, device: torch.device) -> None:
    """Once, balanced for a seeded batch of noise. So a picture depends on neither its batch nor earlier calls."""
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            setattr(layer, ROUNDED_WEIGHTS, {})
    side, t = _CALIBRATION_TOKENS * model.config.stride, torch.tensor(_CALIBRATION_TIMES, device=device)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        images, conditions = random_batch([len(GARMENT_KINDS)] * len(t), (side, side))
    with torch.autocast(device.type, torch.bfloat16, dtype == torch.bfloat16, cache_enabled=False):
        model(images.to(device), t, conditions.to(device))


def is_quantised(weight: Tensor) -> bool:
    """As torchao's weights are: a tensor subclass that holds integers and scales."""
    return type(weight) not in (Tensor, nn.Parameter) and hasattr(weight, "__tensor_flatten__")


def _is_plain(layer: nn.Module, *kinds: type[nn.Module]) -> bool:
    return any(is_plain(layer, kind) for kind in kinds)


def _quantised_forward(layer: nn.Linear, forward: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    if x.numel() == 0:  # the unconditional branch's garments; torchao cannot quantise an empty input
        return x.new_empty(*x.shape[:-1], layer.out_features)
    # A weight that was quantised from 16 bits cannot be cast, and takes no other input.
    return forward(x if layer.weight.dtype == torch.float32 else x.to(layer.weight.dtype)).to(x.dtype)


def fingerprint(model: UDiT) -> str:
    """Tells one model's weights from another's, or from its own at another step.

    It reads a few values of each tensor, as bf16, so that a model and its frozen copy have the same one. Person files
    store it: it must never change.
    """
    digest = hashlib.sha256()
    for name, tensor in sorted(model.state_dict().items()):
        digest.update(f"{name}{list(tensor.shape)}".encode())
        digest.update(_sampled(tensor).to("cpu", torch.bfloat16).view(torch.int16).numpy().tobytes())
    return digest.hexdigest()[:32]


def _sampled(tensor: Tensor) -> Tensor:
    tensor = tensor.dequantize() if is_quantised(tensor) else tensor
    count = min(_FINGERPRINT_VALUES, tensor.numel())
    return tensor.take(torch.arange(count, device=tensor.device) * tensor.numel() // count)
