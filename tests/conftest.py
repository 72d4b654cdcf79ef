import os

import pytest
import torch
from hypothesis import HealthCheck, settings

from mmvto_fast import _C
from mmvto_fast.annotation import models
from mmvto_fast.ops.dispatch import overriding
from tests.support.devices import HAS_GPU

if HAS_GPU:
    torch.backends.cudnn.allow_tf32 = False  # fp32 results are judged as fp32
else:
    os.environ["TRITON_INTERPRET"] = "1"  # read when triton is imported
    from tests.support import interpreter

    interpreter.repair()

if "PYTEST_XDIST_WORKER_COUNT" in os.environ:
    torch.set_num_threads(max(1, torch.get_num_threads() // int(os.environ["PYTEST_XDIST_WORKER_COUNT"])))

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=25, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--large", action="store_true", help="also run the tests marked `large`")


def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("gpu") and not HAS_GPU:
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))
        if item.get_closest_marker("large") and not config.getoption("--large"):
            item.add_marker(pytest.mark.skip(reason="runs with --large"))


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def annotating_models():
    """Lets a test load them."""


@pytest.fixture(autouse=True)
def _no_downloads(request, monkeypatch):
    if "annotating_models" not in request.fixturenames:
        monkeypatch.setattr(models, "are_installed", lambda: False)


@pytest.fixture(params=_C.instruction_sets())
def instruction_set(request):
    _C.use_instruction_set(request.param)
    yield
    _C.use_instruction_set(_C.instruction_sets()[0])


@pytest.fixture
def poisoned_outputs(monkeypatch):
    """Fill every fresh float tensor with NaN, so that an element which no kernel writes fails the test."""

    def poisoning(allocate):
        def allocate_poisoned(*args, **kwargs):
            tensor = allocate(*args, **kwargs)
            if tensor.is_floating_point():
                tensor.detach().fill_(torch.nan)
            return tensor

        return allocate_poisoned

    for owner, name in [(torch, "empty"), (torch, "empty_like"), (torch, "empty_strided"), (torch.Tensor, "new_empty")]:
        monkeypatch.setattr(owner, name, poisoning(getattr(owner, name)))


@pytest.fixture
def library_convs():
    """For a test that counts ops: what `auto` picks depends on the processor."""
    with overriding({"family": "conv", "backends": ["library"]}):
        yield
