import math
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from mmvto_fast.training.ema import MovingAverage
from mmvto_fast.training.optimizer import make_optimizer, optimizer_tensors, set_learning_rate
from mmvto_fast.training.step import accumulate_gradients, update_if_finite
from tests.support.devices import DEVICE


@given(st.integers(1, 9), st.floats(0.01, 100))
def test_micro_batches_give_the_clipped_gradient_of_the_whole_batch(micro_batch, clip):
    model, inputs = nn.Linear(4, 3), torch.randn(7, 4)

    def loss(x):
        return model(x).square().mean()

    loss(inputs).backward()  # also leaves gradients that the step must not add to
    want = torch.cat([parameter.grad.flatten() for parameter in model.parameters()])
    losses = [(len(part) / 7, partial(loss, part)) for part in inputs.split(micro_batch)]
    total, norm = accumulate_gradients(model, losses, "fp32", clip)
    torch.testing.assert_close((total, norm), (loss(inputs), want.norm()))
    got = torch.cat([parameter.grad.flatten() for parameter in model.parameters()])
    torch.testing.assert_close(got, want * min(1, clip / want.norm()))


@pytest.mark.parametrize("norm", [math.nan, math.inf])
def test_a_non_finite_step_changes_nothing(norm):
    parameter = nn.Parameter(torch.ones(3))
    parameter.grad = torch.full((3,), norm)
    optimizer = make_optimizer([parameter], "adam", 0.1)
    assert not update_if_finite(optimizer, norm)
    assert parameter.eq(1).all()
    assert not optimizer.state


@pytest.mark.parametrize(("kind", "state_bytes"), [("adam", 8), ("adam8bit", 2)])
def test_the_named_tensors_are_all_of_an_optimizers_state(kind, state_bytes):
    if kind == "adam8bit":
        pytest.importorskip("torchao")
    first, second = (nn.Parameter(torch.zeros(64, 64, device=DEVICE)) for _ in range(2))
    original, restored = (make_optimizer([parameter], kind, 1.0) for parameter in (first, second))

    def step(optimizer, parameter, gradient):
        set_learning_rate(optimizer, 0.01)
        parameter.grad = gradient.clone()
        optimizer.step()

    gradients = torch.randn(2, 64, 64, device=DEVICE)
    with torch.compiler.set_stance("default" if DEVICE.type == "cuda" else "force_eager"):  # torchao's compile is slow
        step(original, first, gradients[0])
        torch.testing.assert_close(first.detach(), -0.01 * gradients[0].sign(), rtol=0.01, atol=0)
        state, target = optimizer_tensors(original, {"w": first}), optimizer_tensors(restored, {"w": second})
        assert not second.any()
        for name, tensor in state.items():
            target[name].copy_(tensor)
        second.data.copy_(first)
        step(original, first, gradients[1])
        step(restored, second, gradients[1])
    assert torch.equal(first, second)
    assert sum(tensor.nbytes for tensor in state.values()) / first.numel() == pytest.approx(state_bytes, rel=0.02)


@pytest.mark.parametrize("on_host", [False, True])
def test_the_average_warms_up_to_its_decay(on_host):
    weight = torch.zeros(1, device=DEVICE)
    average, want = MovingAverage({"w": weight}, 0.5, on_host), 0.0
    for step in range(1, 20):
        weight.fill_(step)
        average.update(step)
        decay = min(0.5, step / (step + 9))
        want = decay * want + (1 - decay) * step
        assert average.tensors["w"].item() == pytest.approx(want)
    assert average.tensors["w"].device.type == ("cpu" if on_host else DEVICE.type)


def test_bf16_weights_follow_updates_far_under_their_last_digit():
    pytest.importorskip("torchao")
    parameter = nn.Parameter(torch.ones(64, 64, device=DEVICE, dtype=torch.bfloat16))
    optimizer, average = make_optimizer([parameter], "adam8bit-bf16", 1e-4), MovingAverage({"w": parameter}, 0, False)
    with torch.compiler.set_stance("force_eager"):
        for step in range(1, 51):
            parameter.grad = torch.ones_like(parameter)
            optimizer.step()
            average.update(step)
    assert average.tensors["w"].dtype == torch.float32
    assert 1 - average.tensors["w"].mean().item() == pytest.approx(50e-4, rel=0.05)
