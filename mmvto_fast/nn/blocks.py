"""The UDiT's two blocks in plain PyTorch. `fused` has the passes that run in their place on our kernels."""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mmvto_fast.nn import fused
from mmvto_fast.nn.execution import Switchable, checkpointed, fused_by
from mmvto_fast.ops.attention.spans import unpack, zero_where_absent
from mmvto_fast.ops.tensors import check_tensor
from mmvto_fast.ops.tokens.reference import adaln_formula, split_heads_formula

MLP_RATIO = 4


def group_norm(channels: int) -> nn.GroupNorm:
    return nn.GroupNorm(min(32, channels // 4), channels)


def start_at_zero(layer: nn.Module) -> None:
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)


def keep_variance(layer: nn.Linear | nn.Conv2d | nn.ConvTranspose2d, inputs: int | None = None) -> None:
    """Draw weights that give each output the variance of one of its `inputs`, by default all that it reads.

    PyTorch's default passes on a third of it and adds a random bias. Over an encoder's levels that buries a garment's
    colour under constants, and the model is slow to learn to use it.
    """
    nn.init.normal_(layer.weight, std=(inputs or layer.weight[0].numel()) ** -0.5)
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)


class ResBlock(Switchable):
    """The UNet's residual block, with FiLM from an embedding if `embedding_width` is given.

    Fused, it keeps two maps for the backward pass, x and the first conv's result, where eager PyTorch keeps six or
    seven. At the `block` level it keeps x alone, and reruns the first conv but never the second.
    """

    def __init__(self, channels: int, embedding_width: int | None = None) -> None:
        super().__init__()
        if channels < 4 or channels % min(32, channels // 4):
            raise ValueError(f"channels must be a multiple of 4 up to 128, or of 32 above it, got {channels}")
        self.channels = channels
        self.norm1 = group_norm(channels)
        self.conv1 = nn.Conv2d(channels, channels, 3, padding=1)
        self.norm2 = group_norm(channels)
        self.film = None if embedding_width is None else nn.Linear(embedding_width, 2 * channels)
        self.conv2 = nn.Conv2d(channels, channels, 3, padding=1)
        start_at_zero(self.conv2)

    @fused_by(fused.res_block_forward)
    @checkpointed
    def forward(self, x: Tensor, embedding: Tensor | None = None) -> Tensor:
        """x is [N, C, H, W], best channels-last, and `embedding` is [N, embedding_width]."""
        fused.check_res_block_inputs(self, x, embedding)
        h = self.norm2(self.conv1(F.silu(self.norm1(x))))
        if self.film is not None:
            scale, shift = self.film(embedding)[:, :, None, None].chunk(2, 1)
            h = h * (1 + scale) + shift
        return x + self.conv2(F.silu(h))


class Context(NamedTuple):
    """What every DiT block is conditioned on. It stays fixed through the blocks."""

    embedding: Tensor  # [B, E], for adaLN
    tokens: Tensor  # [B, M, E], joined to the self-attention's keys and values
    person: Tensor  # [B, L, F], joined to the MLP's input
    garments: Tensor  # [P, Lk, F]. The plain block needs `every_slot`
    slots: Tensor  # [B, G] int64 on the CPU: an index into `garments`, or -1
    projected: tuple[Tensor, ...] | None = None  # one block's K and V of the garments, where many calls share them

    def every_slot(self) -> Context:
        """With all G slots of each sample in order, the absent ones 0."""
        garments = unpack(self.garments, self.slots).flatten(0, 1)
        return Context(self.embedding, self.tokens, self.person, garments, _in_order(self.slots >= 0))


def _in_order(present: Tensor) -> Tensor:
    return torch.arange(present.numel(), device=present.device).view(present.shape).where(present, -1)


def dit_context(
    embedding: Tensor, tokens: Tensor, person: Tensor, garments: Tensor, present: Tensor | None = None
) -> Context:
    """The second argument of a `DiTBlock`, on any backend. Build it once for all blocks.

    Args:
        embedding: [B, embedding_width], for adaLN.
        tokens: [B, M, embedding_width], joined to the self-attention's keys and values.
        person: [B, L, feature_width], joined to the MLP's input.
        garments: [B, G, Lk, feature_width].
        present: [B, G] bool, best on the CPU. An absent garment counts as zero features. None means all are present.
    """
    check_tensor("embedding", embedding, ("B", "E"))
    (batch, width), device = embedding.shape, embedding.device
    check_tensor("tokens", tokens, (batch, "M", width), device=device)
    check_tensor("person", person, (batch, "L", "F"), device=device)
    check_tensor("garments", garments, (batch, "G", "Lk", person.shape[2]), device=device)
    if present is None:
        present = torch.ones(garments.shape[:2], dtype=torch.bool, device="cpu")
    else:
        check_tensor("present", present, garments.shape[:2], (torch.bool,))
        garments = zero_where_absent(garments, present)
    return Context(embedding, tokens, person, garments.flatten(0, 1), _in_order(present.cpu()))


class DiTBlock(Switchable):
    """Self-attention with conditioning tokens, an MLP that sees the person, and cross-attention to the garments.

    Each of the three is gated by adaLN-Zero. Absent garments count as zero features; with no bias on the
    cross-attention's K, V and output projections, the fused pass can skip them exactly.
    """

    def __init__(self, width: int, heads: int, embedding_width: int, feature_width: int) -> None:
        super().__init__()
        self.width, self.heads = width, heads
        self.modulation = nn.Linear(embedding_width, 9 * width)
        self.self_qkv = nn.Linear(width, 3 * width)
        self.token_kv = nn.Linear(embedding_width, 2 * width)
        self.self_log_gain = nn.Parameter(torch.zeros(heads))
        self.self_out = nn.Linear(width, width)
        self.mlp_in = nn.Linear(width + feature_width, MLP_RATIO * width)
        self.mlp_out = nn.Linear(MLP_RATIO * width, width)
        self.cross_q = nn.Linear(width, width)
        self.cross_kv = nn.Linear(feature_width, 2 * width, bias=False)
        self.cross_log_gain = nn.Parameter(torch.zeros(heads))
        self.cross_out = nn.Linear(width, width, bias=False)
        for layer in self.children():
            if isinstance(layer, nn.Linear) and layer is not self.modulation:
                keep_variance(layer)
        start_at_zero(self.modulation)

    @fused_by(fused.dit_block_forward)
    @checkpointed
    def forward(self, x: Tensor, context: Context) -> Tensor:
        """x is [B, L, width]."""

        def heads(projection: Tensor) -> Tensor:
            return fused.heads_of(projection, self.heads, self.width)

        scales, shifts, gates = self.modulation(context.embedding).unflatten(1, (3, 3, -1)).unbind(1)

        qkv = self.self_qkv(adaln_formula(x, scales[:, 0], shifts[:, 0]))
        q, k, v = split_heads_formula(heads(qkv), heads(self.token_kv(context.tokens)), self.self_log_gain)
        x = x + gates[:, 0, None] * self.self_out(_attention(q, k, v))

        joined = torch.cat([adaln_formula(x, scales[:, 1], shifts[:, 1]), context.person], 2)
        x = x + gates[:, 1, None] * self.mlp_out(F.gelu(self.mlp_in(joined), approximate="tanh"))

        queries = self.cross_q(adaln_formula(x, scales[:, 2], shifts[:, 2]))
        (q,) = split_heads_formula(heads(queries), None, self.cross_log_gain)
        garments = context.garments.unflatten(0, context.slots.shape).flatten(1, 2)
        k, v = split_heads_formula(heads(self.cross_kv(garments)), None, None)
        return x + gates[:, 2, None] * self.cross_out(_attention(q, k, v))


def _attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
