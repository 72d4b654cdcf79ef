import pytest
import torch

from mmvto_fast import UDiT, UDiTConfig
from mmvto_fast.model.synthetic import randomize
from mmvto_fast.model.trained_on import TrainedOn
from tests.training.launching import Launch

RECIPE = """
checkpoint = "{start}"
batch_size = 4
micro_batch = 1
learning_rate = 1e-3
warmup_steps = 2
clip = 0.5
condition_dropout = 0.5
held_out_samples = 3
precision = "fp32"
stages = [{{ height = 8, width = 4, steps = 3 }}, {{ height = 16, width = 8, steps = 3 }}]
"""


@pytest.fixture(scope="session")
def start(tmp_path_factory):
    """A very small model with every parameter off its initial value, so that every gradient matters at once."""
    folder = tmp_path_factory.mktemp("start")
    torch.manual_seed(0)
    model = UDiT(UDiTConfig((8, 16), (1, 1), dit_depth=2, dit_width=32, heads=2, embedding_width=8))
    randomize(model)
    model.trained_on = TrainedOn()
    model.save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def recipe(tmp_path_factory, start):
    """The flags for two stages of three steps."""
    path = tmp_path_factory.mktemp("recipe") / "recipe.toml"
    path.write_text(RECIPE.format(start=start))
    return "--recipe", path


@pytest.fixture(scope="session")
def unbroken(tmp_path_factory, recipe):
    """That recipe, run by one process."""
    out = tmp_path_factory.mktemp("unbroken") / "run"
    Launch(out, *recipe).finish()
    return out


@pytest.fixture
def on_cpu(monkeypatch):
    """For `train_here`: the device and the one thread that `Launch` gives."""
    monkeypatch.setattr("mmvto_fast.training.ranks.default_device", lambda: torch.device("cpu"))
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "run"
