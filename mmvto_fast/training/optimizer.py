"""Adam from a library, with fp32 or 8-bit moments."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

OPTIMIZERS = ("adam", "adam8bit", "adam8bit-bf16")  # each is leaner, and less exact, than the one before
BETAS = (0.9, 0.99)


def weight_dtype(kind: str) -> torch.dtype:
    """In which this optimiser expects the weights, and so their gradients."""
    return torch.bfloat16 if kind == "adam8bit-bf16" else torch.float32


def make_optimizer(parameters: Iterable[nn.Parameter], kind: str, learning_rate: float) -> Optimizer:
    """`adam` is PyTorch's fused Adam, with 8 bytes of state a parameter; `adam8bit` is torchao's, with about 2.

    `adam8bit-bf16` also rounds bf16 weights stochastically, from PyTorch's global generator. Rounding to nearest would
    lose every update under 0.2% of its weight.
    """
    if kind not in OPTIMIZERS:
        raise ValueError(f"optimizer must be one of {', '.join(OPTIMIZERS)}, got {kind!r}")
    if kind == "adam":
        return torch.optim.Adam(parameters, learning_rate, BETAS, fused=True)
    try:
        from torchao.optim import Adam8bit
    except ModuleNotFoundError as error:
        raise ValueError(f"the {kind} optimizer needs torchao: pip install 'mmvto_fast[torchao]'") from error
    return Adam8bit(parameters, learning_rate, BETAS, bf16_stochastic_round=weight_dtype(kind) == torch.bfloat16)


def set_learning_rate(optimizer: Optimizer, learning_rate: float) -> None:
    for group in optimizer.param_groups:
        if isinstance(group["lr"], Tensor):  # torchao compiles its update, and a new float would compile it again
            group["lr"].fill_(learning_rate)
        else:
            group["lr"] = learning_rate


def optimizer_tensors(optimizer: Optimizer, parameters: Mapping[str, nn.Parameter]) -> dict[str, Tensor]:
    """The optimiser's own state tensors by name, to save or to load into."""
    if not optimizer.state:
        _allocate_state(optimizer, parameters.values())
    tensors: dict[str, Tensor] = {}
    for name, parameter in parameters.items():
        for key, value in optimizer.state[parameter].items():
            if hasattr(value, "codes"):  # an 8-bit moment
                tensors |= {f"{name}.{key}.codes": value.codes, f"{name}.{key}.scale": value.scale}
            else:
                tensors[f"{name}.{key}"] = value
    return tensors


def _allocate_state(optimizer: Optimizer, parameters: Iterable[nn.Parameter]) -> None:
    """Adam allocates at its first step. One on zero gradients moves no weight, and leaves both moments at 0."""
    for parameter in parameters:
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
    optimizer.zero_grad(set_to_none=False)
    optimizer.step()
    for state in optimizer.state.values():
        state["step"].zero_()
