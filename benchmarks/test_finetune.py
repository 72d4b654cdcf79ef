"""One step of person fine-tuning, beside the same step on the reference model in its two memory formats."""

import functools
import itertools

import pytest

from benchmarks.modes import by_mode
from benchmarks.test_sampling import HEADLINE, PRECISION, SMALL, pipeline_for
from mmvto_fast.bench.check import relative_error
from mmvto_fast.bench.memory import measure_pass
from mmvto_fast.bench.trials import PEER_ERROR_LIMIT
from mmvto_fast.training.finetune import FeatureTuner, Tuning

CONTENDERS = {
    "ours": ("ours", "channels-last"),
    "eager": ("eager", "contiguous"),
    "eager, channels-last": ("eager", "channels-last"),
    "torch.compile": ("torch.compile", "channels-last"),
}


def tuner_for(case, contender):
    pipeline = pipeline_for(case, *CONTENDERS[contender])
    pair = pipeline.example("procedural:0", ["procedural:1", "procedural:2", None])
    tuner = FeatureTuner(pipeline, [pair], Tuning(batch_size=case.batch))
    tuner.step(1)
    return pipeline, tuner


@functools.cache
def eager_gradient(case):
    return tuner_for(case, "eager")[1].features.grad


TRIALS = itertools.product((HEADLINE, SMALL), CONTENDERS)


@pytest.mark.parametrize(("case", "contender"), by_mode(TRIALS, lambda case, name: "compile" not in name))
def test_finetuning_step(measure, device, case, contender):
    pipeline, tuner = tuner_for(case, contender)
    limit = 1e-3 if PRECISION == "fp32" and contender == "ours" else PEER_ERROR_LIMIT
    assert relative_error(tuner.features.grad, eager_gradient(case)) <= limit
    saved, peak = measure_pass(pipeline.autocast()(functools.partial(tuner.loss, 1, range(case.batch))), device)
    facts = {"backends": pipeline.backends(case.batch), "peak_bytes": peak, "saved_bytes": saved}
    step = functools.partial(tuner.step, 1)
    measure(step, op="fine-tuning", case=str(case), passes="one step", contender=contender, warm=True, **facts)
