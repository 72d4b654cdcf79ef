"""The check that `train`, `finetune` and `sample` make on a GPU that is new to them, here on any device."""

import json

import pytest
import torch

from mmvto_fast.bench import first_use
from mmvto_fast.bench.cases import NormCase
from mmvto_fast.bench.check import BOTH
from mmvto_fast.environment import hardware_name
from tests.model.common import RESOLUTION, random_model
from tests.support.devices import DEVICE

DEVICE = torch.empty(0, device=DEVICE).device


@pytest.fixture(autouse=True)
def _a_new_machine(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(first_use, "PASSED", tmp_path / "passed.json")
    first_use.PASSED.write_text("{}")


@pytest.fixture
def kernels():
    return first_use.kernels_of(random_model(), RESOLUTION, 1, torch.float32)


def announcements(kernels):
    said = []
    first_use.check_kernels(kernels, DEVICE, BOTH, said.append)
    return said


def test_every_kernel_in_use_is_checked_once_for_a_device_and_its_versions(kernels, monkeypatch):
    used = random_model().backends(RESOLUTION).items()
    assert {(case.family.name, backend) for case, backend in kernels} == set(used) - {("conv", "library")}
    assert announcements(kernels) == [
        f"checking {len(kernels)} kernels against their formulas, once for this {hardware_name(DEVICE)}"
    ]
    assert not announcements(kernels)
    monkeypatch.setattr(torch, "__version__", "99.0")
    assert announcements(kernels)


def test_a_committed_result_spares_the_check(kernels):
    names = [first_use.kernel_name(case.family.name, backend, "float32") for case, backend in kernels]
    first_use.PASSED.write_text(json.dumps({hardware_name(DEVICE): names}))
    assert not announcements(kernels)


@pytest.mark.parametrize(("fault", "cause"), [(lambda y: y * 1.001, "error .*, limit"), (lambda y: 1 / 0, "division")])
def test_a_failure_names_the_kernel_and_the_way_round_and_is_not_remembered(kernels, monkeypatch, fault, cause):
    right = NormCase.fused
    monkeypatch.setattr(NormCase, "fused", lambda *given: fault(right(*given)))
    for _ in range(2):
        with pytest.raises(
            ValueError, match=rf"film_group_norm \(norm on \w+ in float32\).*{cause}.*--backend reference"
        ):
            announcements(kernels)


def test_a_cache_that_cannot_be_written_stops_nothing(kernels, tmp_path):
    (tmp_path / "cache").touch()
    assert announcements(kernels[:1]) == announcements(kernels[:1]) != []
