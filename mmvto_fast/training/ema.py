"""The exponential moving average of the weights, which is what a run exports."""

from collections.abc import Mapping

import torch
from torch import Tensor

from mmvto_fast.ops.torch_internals import lerp_each_
from mmvto_fast.training.parallel import local

EMA_PLACES = ("device", "host", "off")


class MovingAverage:
    """An fp32 copy of each parameter, sharded as it is. On the host it costs a transfer a step instead of memory."""

    def __init__(self, parameters: Mapping[str, Tensor], decay: float, on_host: bool) -> None:
        self.tensors = {
            name: parameter.detach().to("cpu" if on_host else parameter.device, torch.float32, copy=True)
            for name, parameter in parameters.items()
        }
        self._parameters = parameters
        self._decay = decay
        self._on_host = on_host

    @torch.no_grad()
    def update(self, step: int) -> None:
        """Until the decay is reached, the average spans about the last tenth of the run, and so forgets the start."""
        weight = 1 - min(self._decay, step / (step + 9))
        averages = [local(average) for average in self.tensors.values()]
        weights = [local(parameter) for parameter in self._parameters.values()]
        if self._on_host or weights[0].dtype != torch.float32:
            for average, current in zip(averages, weights, strict=True):
                average.lerp_(current.to(average.device).float(), weight)
        else:
            lerp_each_(averages, weights, weight)
