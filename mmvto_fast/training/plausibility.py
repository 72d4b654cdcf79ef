"""Noticing damage in a checkpoint of format 1, which has no checksums, from what training cannot have produced."""

from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from mmvto_fast.training.checkpoints import Damaged, Position
from mmvto_fast.training.parallel import local

CHANCE_ZEROS = 8  # in one tensor: a weight may pass through exactly 0
LEAST_MOMENT = 1e-12  # a smaller gradient's square may underflow


def check_state(tensors: Mapping[str, Tensor], position: Position) -> None:
    """Zeros alone prove nothing, as many layers start at 0. Zeros beside a parameter's other, non-zero tensors do."""
    state = {name: local(tensor) for name, tensor in tensors.items()}
    has_updated = position.step > position.skipped_in_a_row
    for name, tensor in state.items():
        is_count, is_square = name.endswith(".step"), name.endswith(".exp_avg_sq")
        if not tensor.isfinite().all() or (is_square and (tensor < 0).any()):
            raise Damaged(f"{name} holds values that training does not give")
        if is_count and not has_updated <= tensor.item() <= position.step:
            raise Damaged(f"{name} counts {tensor.item():g} steps of {position.step}")
        if name.endswith(".exp_avg.codes") and not tensor.any():  # the 8-bit code 0 is the most negative moment
            raise Damaged(f"{name} has been overwritten with zeros")
    for parameter in (name.removeprefix("model.") for name in state if name.startswith("model.")):
        weight, average = f"model.{parameter}", f"ema.{parameter}"
        moment, square = f"optimizer.{parameter}.exp_avg", f"optimizer.{parameter}.exp_avg_sq"
        for name, witness in ((weight, average), (average, weight), (weight, moment), (square, moment)):
            if name in state and witness in state:
                is_set = state[witness].abs().to(state[name].device) > LEAST_MOMENT
                if (is_set & (state[name] == 0)).sum() > CHANCE_ZEROS:
                    raise Damaged(f"{name} has been overwritten with zeros")


def check_against_export(weights: Mapping[str, Tensor], path: Path) -> None:
    """The export of another step differs nearly everywhere. One that differs in places is of this step."""
    try:
        with safe_open(path, "pt") as exported:
            changed = [name for name, tensor in weights.items() if not torch.equal(tensor, exported.get_tensor(name))]
    except (OSError, SafetensorError):
        return
    if 0 < len(changed) < len(weights) / 2:
        raise Damaged(f"its {changed[0]} differs from that in {path}, so one of the two has changed")
