"""Replays the model's prediction as a CUDA graph. The graphs last from one batch, and one call, to the next."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from mmvto_fast import graphs
from mmvto_fast.model.conditions import Prepared
from mmvto_fast.model.udit import UDiT

MOST_GRAPHS = 8  # each holds a copy of its garments' K and V


@dataclass
class _Graph:
    inputs: tuple[Tensor, Tensor, Sequence[Prepared]]
    reader: object  # whose branches the inputs hold
    replay: Callable[[], list[Tensor]] | None = None


class ReplayedPredictions:
    """A graph for each shape of batch and outfit: its first step is launched plainly, and its second is captured."""

    def __init__(self, model: UDiT, device: torch.device) -> None:
        self._model, self._device = model, device
        self._graphs: dict[Hashable, _Graph] = {}

    def under(self, branches: Sequence[Prepared]) -> Callable[[Tensor, Tensor], list[Tensor]]:
        """`model.predict` as a function of z_t and t. The next call overwrites its results."""
        model, reader = self._model, object()
        weights = tuple(parameter.data_ptr() for parameter in model.parameters())
        fixed = graphs.signature(branches, self._device), weights, model.execution

        def predict(z_t: Tensor, t: Tensor) -> list[Tensor]:
            key = fixed, graphs.signature((z_t, t), self._device), torch.is_autocast_enabled(self._device.type)
            if (graph := self._graphs.get(key)) is None:
                if len(self._graphs) in (0, MOST_GRAPHS):
                    self._graphs.clear()
                    self._recorder = graphs.Recorder(self._device)
                graph = _Graph(graphs.own_copy((z_t, t, branches)), reader)
                predictions = self._recorder.launch(lambda: model.predict(*graph.inputs))
                self._graphs[key] = graph
                return predictions
            graphs.refill(graph.inputs[:2], (z_t, t))
            if graph.reader is not reader:
                graphs.refill(graph.inputs[2], branches)
                graph.reader = reader
            graph.replay = graph.replay or self._recorder.capture(lambda: model.predict(*graph.inputs))
            return graph.replay()

        return torch.no_grad()(predict)
