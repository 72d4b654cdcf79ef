"""What one run of the command does and writes."""

import functools
import json
import os
import shutil
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from mmvto_fast import UDiT
from mmvto_fast.data import DataError, Procedural, collate
from mmvto_fast.data.sheet import to_picture
from mmvto_fast.training import step as step_module
from mmvto_fast.training.sheets import SHEET_SAMPLING
from mmvto_fast.tryon import TryOnPipeline
from tests.training.launching import Launch, assert_same_run, checkpoints, rows, weights

pytestmark = pytest.mark.xdist_group("training")


def saved(out, part):
    (path,) = (out / "checkpoints" / checkpoints(out)[-1]).glob("*.safetensors")
    return {name.removeprefix(part): tensor for name, tensor in load_file(path).items() if name.startswith(part)}


def test_a_run_folder_holds_a_model_its_description_and_a_row_a_step(unbroken):
    assert [(row["step"], row["stage"]) for row in rows(unbroken)] == [(1, 1), (2, 1), (3, 1), (4, 2), (5, 2), (6, 2)]
    assert [row["learning_rate"] for row in rows(unbroken)] == [5e-4, *[1e-3] * 5]
    assert [row["step"] for row in rows(unbroken) if "held_out_loss" in row] == [3, 6]
    config = json.loads((unbroken / "config.json").read_text())
    assert config["backends"].keys() == {"norm", "conv", "tokens", "attention"}
    assert config["environment"]["torch"] == torch.__version__
    assert (config["weights"], config["recipe"]["batch_size"]) == ("ema", 4)
    torch.testing.assert_close(UDiT.from_pretrained(unbroken).state_dict(), saved(unbroken, "ema."), rtol=0, atol=0)
    assert not torch.equal(*(UDiT.from_pretrained(path).garment_kinds for path in (unbroken, unbroken / "stage-1")))
    assert (unbroken / "model.safetensors").stat().st_mode == (unbroken / "metrics.jsonl").stat().st_mode


def test_the_average_is_the_same_on_the_host_and_without_it_the_raw_weights_are_exported(tmp_path, recipe, unbroken):
    for place in ("host", "off"):
        Launch(tmp_path / place, *recipe, "--ema", place).finish()
    assert_same_run(tmp_path / "host", unbroken)
    torch.testing.assert_close(weights(tmp_path / "off"), saved(unbroken, "model."), rtol=0, atol=0)


def test_sample_sheets_show_the_exported_weights_and_change_nothing(out, recipe, unbroken):
    Launch(out, *recipe, "--sheet-samples", 2, "--sheet-every", 2).finish()
    assert_same_run(out, unbroken)
    assert sorted(path.name for path in (out / "samples").iterdir()) == [f"step-{step}.png" for step in (2, 3, 4, 6)]
    assert TryOnPipeline.from_pretrained(out / "stage-1").resolution == (8, 4)
    pipeline = TryOnPipeline.from_pretrained(out, precision="fp32", device="cpu")
    conditions = collate([Procedural((16, 8), "test_paired")[0]]).to("cpu")[1]
    want = np.asarray(to_picture(pipeline(conditions, sampling=SHEET_SAMPLING)[0])).astype(int)
    assert np.abs(np.asarray(Image.open(out / "samples/step-6.png"))[:128:8, -64::8] - want).max() <= 1


def test_a_sheet_that_cannot_be_written_is_only_a_warning(out, recipe):
    Launch(out, *recipe, "--stop-at", 2).finish()
    (out / "samples").touch()
    assert "no sample sheet at step 3" in Launch(out, "--resume", "--sheet-samples", 1).finish()
    assert len(rows(out)) == 6


def test_a_run_stored_without_the_newer_keys_goes_on_as_it_began(tmp_path, out, recipe):
    Launch(tmp_path / "whole", *recipe, "--layout-dropout", 0).finish()
    Launch(out, *recipe, "--layout-dropout", 0, "--stop-at", 2).finish()
    config = json.loads((out / "config.json").read_text())
    del config["resolution"]
    for key in ("layout_dropout", "time_shift", "sheet_every", "sheet_samples"):
        del config["recipe"][key]
    (out / "config.json").write_text(json.dumps(config))
    Launch(out, "--resume").finish()
    assert_same_run(out, tmp_path / "whole")


def test_a_seed_fixes_a_run_from_a_preset(tmp_path):
    flags = "--preset", "tiny", "--resolution", "8x4", "--steps", 2, "--batch-size", 1, "--held-out-samples", 0
    for name, seed in (("first", 1), ("again", 1), ("other", 2)):
        Launch(tmp_path / name, *flags, "--seed", seed).finish()
    assert_same_run(tmp_path / "again", tmp_path / "first")
    assert not torch.equal(*(weights(tmp_path / name)["garment_kinds"] for name in ("first", "other")))


def test_a_rare_corrupt_sample_is_reported_and_replaced(out, recipe):
    output = Launch(out, *recipe, "--workers", 1, prepare=_Corrupt(every=8)).finish()
    assert "warning: skipping a sample: [red]broken[/].jpg: cut off" in output
    assert 0 < sum(row["bad_samples"] for row in rows(out)) < 10


@pytest.mark.parametrize(("workers", "every", "cause"), [(0, 2, "samples were bad"), (1, 1, "are bad too")])
def test_data_that_is_largely_corrupt_stops_the_run(out, recipe, workers, every, cause):
    flags = "--workers", workers, "--batch-size", 32, "--micro-batch", 32
    assert cause in Launch(out, *recipe, *flags, prepare=_Corrupt(every)).finish(1)


class _Corrupt:
    def __init__(self, every):
        self.every = every

    def __call__(self):
        read = Procedural.__getitem__

        def read_or_fail(dataset, index):
            if index % self.every == 0:
                raise DataError("[red]broken[/].jpg", "cut off")
            return read(dataset, index)

        Procedural.__getitem__ = read_or_fail


def test_running_out_of_memory_says_what_to_change_and_leaves_the_folder_usable(out, recipe):
    output = Launch(out, *recipe, "--micro-batch", 4, prepare=_allocate_too_much).finish(1)
    assert "out of memory on cpu at 8x4" in output
    assert "--micro-batch 2; --recompute block; --recompute max" in output
    Launch(out, *recipe, "--stop-at", 1).finish()


def _allocate_too_much():
    step_module.diffusion_loss = lambda *_, **__: torch.empty(2**60, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (("--resolution", "8x4", "--resolution", "9x4"), "multiples of 2, got height 9"),
        (("--data", "/no/such/data"), "/no/such/data"),
        (("--preset", "tiny"), "does not have the sizes of the preset tiny"),
        (("--max-time", "soon"), "--max-time must be like"),
        (("--learning-rate", "nan"), "learning_rate must be a number above 0"),
        (("--resolution", "102400x51200", "--steps", 1), "at most 8192"),
        (("--resolution", "1024x512", "--steps", 1, "--batch-size", 512, "--micro-batch", 512), "lower --micro-batch"),
        (("--optimizer", "adam8bit-bf16"), "needs --precision bf16"),
        (("--tensorboard",), "mmvto_fast[tensorboard]"),
        (("--optimizer", "adam8bit"), "mmvto_fast[torchao]"),
    ],
)
def test_bad_input_is_one_line_and_writes_nothing(out, recipe, flags, cause):
    (line,) = Launch(out, *recipe, *flags, prepare=_uninstall_extras).finish(1).splitlines()
    assert cause in line
    assert {path.name for path in out.glob("*")} <= {".lock"}


def _uninstall_extras():
    sys.modules.update(tensorboard=None, torchao=None)


def test_tensorboard_a_trace_and_a_bar(out, recipe, unbroken):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    output = Launch(out, *recipe, "--tensorboard", "--profile", prepare=_pose_as_a_terminal).finish()
    assert "━" in output
    assert "images/s" in output
    board = events.EventAccumulator(str(out / "tensorboard")).Reload()
    assert [event.value for event in board.Scalars("loss")] == pytest.approx([row["loss"] for row in rows(out)])
    assert len(board.Scalars("held_out_loss/t=0.5")) == 2
    trace = json.loads((out / "trace-3.json").read_text())
    assert any("conv" in event.get("name", "") for event in trace["traceEvents"])
    assert_same_run(out, unbroken)


def _pose_as_a_terminal():
    os.environ.update(TTY_COMPATIBLE="1", TTY_INTERACTIVE="1", TERM="xterm", COLUMNS="100")


def test_a_finished_run_resumes_to_nothing_even_if_its_first_weights_are_gone(out, unbroken, start):
    shutil.copytree(unbroken, out)
    config = out / "config.json"
    config.write_text(config.read_text().replace(str(start), str(start / "gone")))
    Launch(out, "--resume").finish()
    assert_same_run(out, unbroken)


def _without_compiling():
    torch.compiler.set_stance("force_eager")  # torchao compiles its update for each shape


def test_bf16_weights_resume_bit_for_bit_on_two_ranks_and_export_fp32(out, recipe, unbroken):
    pytest.importorskip("torchao")
    flags, straight = (*recipe, "--optimizer", "adam8bit-bf16", "--precision", "auto"), out.with_name("straight")
    launch = functools.partial(Launch, ranks=2, prepare=_without_compiling)
    assert "bf16 weights" in launch(straight, *flags).finish()
    launch(out, *flags, "--stop-at", 2).finish()
    launch(out, "--resume").finish()
    assert_same_run(out, straight)
    assert {weight.dtype for weight in weights(out).values()} == {torch.float32}
    losses, exact = ([row["loss"] for row in rows(run) if "loss" in row] for run in (out, unbroken))
    assert losses == pytest.approx(exact, rel=5e-2)
