"""`accelerate`: gives a live model our kernels by changing the classes of its modules, and nothing else about them."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import pairwise
from typing import Any

from torch import nn

from mmvto_fast.nn.execution import Execution, Switchable, has_own_method
from mmvto_fast.nn.norm import FiLMGroupNorm
from mmvto_fast.ops.tensors import is_ordinary
from mmvto_fast.patching.diffusers_block import FusedResnetBlock, fused_class, is_resnet_block, obstacle_in
from mmvto_fast.patching.sequential import FusedSequential, starts_with_norm_and_silu
from mmvto_fast.patching.swapped_norm import FusedGroupNorm, fused_subclass

_Outcome = tuple[int, str]  # a logging level, and what was done

COMPILE_INSTEAD = 'torch.compile(model, backend="mmvto_fast") sees what a model computes, however it is written'
_EXECUTION_BEFORE = "execution_before_accelerate"
_log = logging.getLogger("mmvto_fast.accelerate")
_OWN_FORWARD = logging.INFO, "skipped, as `forward` is replaced on the instance"


def accelerate[Model: nn.Module](model: Model, *, backend: str | None = None, quantize: str | None = None) -> Model:
    """Change `model` in place to run on fused kernels, and return it. A second call is harmless.

    A reference `UDiT` switches to the fused path, and each `nn.GroupNorm` runs on `film_group_norm`. In `nn.Sequential`
    and diffusers' `ResnetBlock2D`, the FiLM, SiLU and conv after a norm are fused with it. Modules, parameters, hooks
    and results stay as they were. The logger "mmvto_fast.accelerate" says at INFO what was fused, swapped and skipped,
    and warns if that is nothing. `explain` shows what runs fused in a real call, and `restore` undoes this.

    Args:
        backend: for every fused module; "reference" brings back plain PyTorch. By default, "auto" takes the place of
            "reference", and any other backend that a module was given is kept.
        quantize: "saved" keeps the fused convs' inputs in 8 bits for the backward pass, "all" also multiplies in
            INT8, and "none" is exact. By default each module keeps its setting.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"model must be a torch.nn.Module, such as a pipeline's unet or vae, got {type(model).__name__}"
        )
    # Refuses an unknown name before anything has changed.
    Execution("auto" if backend is None else backend, quantize="none" if quantize is None else quantize)
    names = {module: name or "the model" for name, module in model.named_modules()}
    for module in names:
        if isinstance(module, Switchable) and original_class(module) is type(module):
            vars(module).setdefault(_EXECUTION_BEFORE, module.execution)
    outcomes: dict[_Outcome, list[str]] = defaultdict(list)
    for module, outcome in (*_swap_norms(names), *_fuse_patterns(names), *_switch(model, backend)):
        outcomes[outcome].append(names[module])
    for module in names:
        if quantize is not None and isinstance(module, Switchable):
            module.execution = replace(module.execution, quantize=quantize)
    for (level, action), found in outcomes.items():
        is_idle = backend == "reference" and action.startswith(("fused", "swapped"))
        _log.log(level, "%s%s (%d): %s", "once a backend is chosen, " * is_idle, action, len(found), ", ".join(found))
    if not any(isinstance(module, Switchable) for module in names):
        _log.warning("accelerate changed nothing in this %s; %s", type(model).__name__, COMPILE_INSTEAD)
    elif not outcomes:
        _log.info("found nothing to change in this %s", type(model).__name__)
    return model


def restore[Model: nn.Module](model: Model) -> Model:
    """Undo `accelerate` in place, and return the model. It then pickles and scripts as it did, without this package."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    originals = {module: original_class(module) for module in model.modules()}
    for module, original in originals.items():
        if original is None:
            raise ValueError(
                f"cannot restore a {type(module).__name__}, whose class was changed again after accelerate"
            )
    for module, original in originals.items():
        before = vars(module).pop(_EXECUTION_BEFORE, None)
        if original is not type(module):
            vars(module).pop("execution", None)
            module.__class__ = original  # type: ignore[assignment]
        elif before is not None:
            module.execution = before
    return model


def original_class(module: nn.Module) -> type[nn.Module] | None:
    """None for a subclass of one of ours, such as `fully_shard` makes."""
    if not isinstance(module, FusedGroupNorm | FusedSequential | FusedResnetBlock):
        return type(module)
    known = {FusedGroupNorm: nn.GroupNorm, FusedSequential: nn.Sequential}
    return known.get(type(module)) or vars(type(module)).get("original")


def _swap_norms(modules: Iterable[nn.Module]) -> Iterator[tuple[nn.Module, _Outcome]]:
    # Our own blocks fuse their norms themselves, and only if those are plain.
    ours = {child for module in modules if isinstance(module, Switchable) for child in module.children()}
    for module in modules:
        if not isinstance(module, nn.GroupNorm) or isinstance(module, FiLMGroupNorm) or module in ours:
            continue
        if has_own_method(module, "forward"):
            yield module, _OWN_FORWARD
        elif fused := FusedGroupNorm if type(module) is nn.GroupNorm else fused_subclass(module):
            name = type(module).__name__
            _change_class(module, fused)
            yield module, (logging.INFO, f"swapped {name}" + _while_unusual(module))
        else:
            yield (
                module,
                (logging.INFO, f"skipped {type(module).__name__}, which may be more than a norm between casts"),
            )


def _while_unusual(module: nn.Module) -> str:
    return "" if all(map(is_ordinary, module.parameters())) else ", though fp64 or quantised weights keep it on PyTorch"


def _fuse_patterns(modules: Iterable[nn.Module]) -> Iterator[tuple[nn.Module, _Outcome]]:
    for module in modules:
        if isinstance(module, FusedSequential | FusedResnetBlock):
            continue
        if isinstance(module, nn.Sequential) and _has_norm_then_silu(module):
            yield module, _fuse_sequential(module)
        elif any(map(is_resnet_block, type(module).__mro__)):
            yield module, _fuse_resnet_block(module)


def _has_norm_then_silu(sequence: nn.Sequential) -> bool:
    return any(isinstance(norm, FusedGroupNorm) and type(after) is nn.SiLU for norm, after in pairwise(sequence))


def _fuse_sequential(sequence: nn.Sequential) -> _Outcome:
    if type(sequence) is not nn.Sequential:
        return _unknown_subclass(sequence, "Sequential")
    if has_own_method(sequence, "forward"):
        return _OWN_FORWARD
    _change_class(sequence, FusedSequential)
    pairs = [pair for pair in pairwise(sequence) if starts_with_norm_and_silu(pair)]
    if all(_while_unusual(norm) for norm, _ in pairs):
        return logging.INFO, "skipped Sequential for as long as its norm or SiLU is hooked, patched or in fp64"
    return logging.INFO, "fused GroupNorm and SiLU in Sequential"


def _fuse_resnet_block(block: Any) -> _Outcome:
    if not is_resnet_block(type(block)):
        return _unknown_subclass(block, "ResnetBlock2D")
    if has_own_method(block, "forward"):
        return _OWN_FORWARD
    fused = fused_class(type(block))
    if isinstance(fused, str):
        return logging.WARNING, f"skipped ResnetBlock2D, whose `forward` is not the one that we know: {fused}"
    _change_class(block, fused)
    if obstacle := obstacle_in(block):
        return logging.INFO, f"skipped ResnetBlock2D for as long as {obstacle}"
    if _while_unusual(block.norm1):
        return logging.INFO, "skipped ResnetBlock2D for as long as it is in fp64"
    return logging.INFO, "fused ResnetBlock2D"


def _change_class(module: nn.Module, kind: type[nn.Module]) -> None:
    vars(module).pop("forward", None)  # the old class's own, which a removed hook has left there
    module.__class__ = kind


def _unknown_subclass(module: nn.Module, base: str) -> _Outcome:
    return logging.INFO, f"skipped {type(module).__name__}, an unknown subclass of {base}"


def _switch(module: nn.Module, backend: str | None) -> Iterator[tuple[nn.Module, _Outcome]]:
    """Yields the outermost of our modules that it switches. Inside one that is fused, `reference` was a choice."""
    if not isinstance(module, Switchable):
        for child in module.children():
            yield from _switch(child, backend)
        return
    if backend is None and module.execution.is_fused:
        return
    before, chosen = module.execution.backend, backend or "auto"
    for part in module.modules():
        if isinstance(part, Switchable) and (backend is not None or not part.execution.is_fused):
            part.execution = replace(part.execution, backend=chosen)
    if before != chosen:
        yield module, (logging.INFO, f"switched {type(module).__name__} from {before} to {chosen}")
