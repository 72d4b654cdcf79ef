"""One step of person fine-tuning, beside the same step on the frozen reference model."""

import functools

from benchmarks.model_case import memory_of
from benchmarks.suite import suite
from benchmarks.test_sampling import HEADLINE, SMALL, SamplingCase
from mmvto_fast.bench.case import Trial
from mmvto_fast.training.finetune import FeatureTuner, Tuning


class FinetuneCase(SamplingCase):
    op, names = "fine-tuning", ("ours", "eager", "torch.compile")

    def run(self, model, contender, passes, memory_format):
        pipeline = self.pipeline(model, contender, memory_format)
        pair = pipeline.example("procedural:0", ["procedural:1", "procedural:2", None])
        tuner = FeatureTuner(pipeline, [pair], Tuning(batch_size=self.batch))
        tuner.step(1)
        loss = pipeline.autocast()(functools.partial(tuner.loss, 1, range(self.batch)))
        results, facts = (
            {"grad of the features": tuner.features.grad.clone()},
            {"backends": pipeline.backends(self.batch)},
        )
        return Trial(functools.partial(tuner.step, 1), results, facts, lambda: memory_of(loss, [tuner.features]))


CASES = [FinetuneCase(*HEADLINE), FinetuneCase(*SMALL)]
test_finetuning_step = suite(CASES, ["one step"], lambda case, contender, passes: contender != "torch.compile")
