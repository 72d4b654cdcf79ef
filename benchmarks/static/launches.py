"""`python -m benchmarks.static.launches`: how many Triton kernels a `paper` pass compiles and launches on an H100.

Nothing is compiled or run. The model is on the meta device, with the dtypes that autocast would give, and its ops
call their launchers.
"""

import json
import os
from collections import Counter
from unittest import mock

os.environ.pop("TRITON_INTERPRET", None)  # read when triton is imported

import torch
import triton

from benchmarks.static.offline_triton import AbsentCard

with mock.patch("torch.library.register_fake"):
    from mmvto_fast import UDiT, UDiTConfig, diffusion_loss
    from mmvto_fast.model.frozen import frozen_copy
    from mmvto_fast.model.synthetic import random_batch
    from mmvto_fast.ops import auto_table, dispatch
    from mmvto_fast.ops.conv.native import Cuda

BATCHES = [(2,), (1,), (3,), (0,), (2, 2), (1, 3, 2), (2,) * 16]


def main() -> None:
    launched: list[tuple[str, str]] = []
    triton.runtime.driver.set_active(AbsentCard(90))
    triton.knobs.runtime.jit_cache_hook = lambda *, key, fn, **_: not launched.append((fn.name, key))  # skips it
    rules = [rule | {"arch": "meta"} for rule in auto_table.rules_for("sm_90") if rule["family"] != "attention"]
    with torch.device("meta"):
        model = frozen_copy(UDiT(UDiTConfig.preset("paper")), torch.bfloat16, torch.device("meta")).requires_grad_()
    compiled: set[tuple[str, str]] = set()
    with (
        dispatch.overriding(*rules, {"family": "attention", "backends": ["sdpa"]}),
        mock.patch.object(Cuda, "run"),
    ):
        for counts in BATCHES:
            launched.clear()
            diffusion_loss(model, *random_batch(counts, (1024, 512), "meta")).backward()
            new = Counter(name.rpartition(".")[2] for name, _ in set(launched) - compiled)
            print(json.dumps({"garments": counts, "launches": len(launched), "compiled": new.total(), "kernels": new}))
            compiled.update(launched)


if __name__ == "__main__":
    main()
