"""Replication, sharding and compilation, applied to the model from outside."""

import warnings
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from mmvto_fast.diffusion.loss import diffusion_loss
from mmvto_fast.model.conditions import Conditions
from mmvto_fast.model.config import UDiTConfig
from mmvto_fast.model.precision import autocast
from mmvto_fast.model.synthetic import random_batch
from mmvto_fast.model.udit import UDiT
from mmvto_fast.nn.blocks import DiTBlock, ResBlock
from mmvto_fast.ops.torch_internals import configure_dynamo
from mmvto_fast.training.ranks import Ranks

PARALLEL_MODES = ("ddp", "fsdp")
# All ResBlocks share one function, and so one limit. It has a graph for each width, with FiLM and without, for a batch
# of 0, 1 or more, with gradients and without, and a few from before dynamo has seen which sizes vary.
GRAPH_LIMIT = 256


def distribute(model: UDiT, mode: str, ranks: Ranks, precision: str) -> nn.Module:
    """Put `model` on this rank's device, and return the module to call. Outside `torchrun` that is the model itself."""
    if not dist.is_initialized():
        return model.to(ranks.device)
    return _shard(model, ranks) if mode == "fsdp" else _replicate(model, ranks.device, precision)


def compile_blocks(model: nn.Module, backend: str = "inductor") -> None:
    """Compile each block in place. Garment packing stays outside the graphs, so they see only a size that varies."""
    # `optimize_ddp` cuts graphs to overlap the all-reduce, as the blocks already do.
    configure_dynamo(recompile_limit=GRAPH_LIMIT, optimize_ddp=False)
    for module in model.modules():
        if isinstance(module, ResBlock | DiTBlock):
            module.compile(fullgraph=True, backend=backend)


def shard_units(model: UDiT) -> list[nn.Module]:
    """Each of these is called once a forward pass on every rank, whatever the garments; a ResBlock need not be."""
    return [model.person_encoder, model.garment_encoder, model.image_encoder, *model.dit.blocks, model.decoder]


def stand_in_batch(config: UDiTConfig, device: torch.device) -> tuple[Tensor, Conditions]:
    return random_batch([1], (4 * config.stride,) * 2, device)


def stand_in_loss(model: nn.Module, config: UDiTConfig, device: torch.device) -> Tensor:
    """A small pass on noise, by which a rank without data takes part in the collectives."""
    return diffusion_loss(model, *stand_in_batch(config, device))


def local(tensor: Tensor) -> Tensor:
    """This rank's part of a tensor that may be sharded."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def whole(tensor: Tensor) -> Tensor:
    """All of a tensor that may be sharded. Every rank must call it."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def _replicate(model: UDiT, device: torch.device, precision: str) -> nn.Module:
    # With `device_ids`, DDP would move `conditions.present` to the GPU, and the model would wait to read it back.
    replica = DistributedDataParallel(model.to(device), gradient_as_bucket_view=True)
    # DDP lays its buckets out anew after its first backward pass, and the layout decides the order in which three or
    # more ranks' gradients are summed. Getting that pass over with makes a resumed run round as an unbroken one does.
    with autocast(precision, device):
        loss = stand_in_loss(replica, model.config, device)
    loss.backward()
    return replica


def _shard(model: UDiT, ranks: Ranks) -> nn.Module:
    """Shard within a node and replicate across nodes, so that only one all-reduce a step leaves a node."""
    nodes, remainder = divmod(ranks.count, ranks.per_node)
    if remainder:
        raise ValueError(f"fsdp needs as many ranks on every node, got {ranks.per_node} here of {ranks.count} in all")
    shape = {"replicate": nodes, "shard": ranks.per_node} if nodes > 1 else {"shard": ranks.count}
    mesh = init_device_mesh(ranks.device.type, tuple(shape.values()), mesh_dim_names=tuple(shape))
    for unit in shard_units(model):
        fully_shard(unit, mesh=mesh)
    # The features are a view of the encoder's last map. That would matter only if they were changed in place.
    warnings.filterwarnings("ignore", r"FSDP2-wrapped module \(FSDPConditionEncoder\) returned a view")
    # By default the root stays gathered until a backward pass. After a held-out loss, `model.parameters()` would then
    # be the gathered copies, and `zero_grad` would miss the shards' gradients.
    fully_shard(model, mesh=mesh, reshard_after_forward=True)
    # The root's own hook moves every tensor that it finds to the GPU. `conditions.present` passes it in a closure.
    model.register_forward_pre_hook(_enclose_conditions, prepend=True)
    model.register_forward_pre_hook(_disclose_conditions)
    return model


def _enclose_conditions(_: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    z_t, t, conditions = inputs
    return z_t, t, lambda: conditions


def _disclose_conditions(_: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    z_t, t, enclosed = inputs
    return z_t, t, enclosed()
