"""A very small model with every kind of block, and one step of it."""

import torch

import mmvto_fast as mf
from mmvto_fast.bench.check import relative_error
from mmvto_fast.model.synthetic import random_batch, randomize
from tests.support.devices import DEVICE

CONFIG = mf.UDiTConfig(widths=(8, 16), blocks=(2, 2), dit_depth=2, dit_width=64, heads=2, embedding_width=16)
RESOLUTION = (12, 8)


def random_model(backend="auto", recompute="cheap", config=CONFIG, device=DEVICE):
    torch.manual_seed(1)
    model = mf.UDiT(config, backend, recompute).to(device)
    randomize(model)
    return model


def mixed_batch(counts=(0, 1, 2, 3), device=DEVICE):
    torch.manual_seed(2)
    images, conditions = random_batch(counts, RESOLUTION)
    return images.to(device), torch.rand(len(counts)).to(device), conditions.to(device)


def results(model, z_t, t, conditions, autocast=None):
    """The output and every gradient, by name."""
    model.zero_grad()
    with torch.autocast(z_t.device.type, autocast, enabled=autocast is not None):
        v = model(z_t, t, conditions)
    v.backward(torch.randn(v.shape, generator=torch.Generator().manual_seed(3)).to(v))
    return {"output": v.detach()} | {name: p.grad for name, p in model.named_parameters() if p.requires_grad}


def assert_same(got, want, limit=2e-5):
    assert list(got) == list(want)
    errors = {name: relative_error(got[name], want[name]) for name in want}
    failures = {name: error for name, error in errors.items() if not error <= limit}
    assert not failures, failures
