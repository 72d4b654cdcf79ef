"""Starts `mmvto-fast train` in processes of its own, forked from a server that has imported torch already."""

import json
import multiprocessing
import os
import socket
import sys
import time
from pathlib import Path

import torch
from safetensors.torch import load_file

from mmvto_fast import cli
from mmvto_fast.model.storage import read_trained_on

_PROCESSES = multiprocessing.get_context("forkserver")
_PROCESSES.set_forkserver_preload([__name__, "mmvto_fast.training.loop", "torch._dynamo"])
TIMEOUT = 1200  # only a hang takes this long


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Launch:
    """`prepare` is a module-level function that each rank calls first. With `ranks`, the environment is torchrun's."""

    def __init__(self, out, *flags, ranks=0, per_node=None, prepare=None, on_gpu=False):
        self.out, self._log = out, out.with_name(f"{out.name}.{time.time_ns()}.log")
        shared = {} if on_gpu else {"CUDA_VISIBLE_DEVICES": ""}
        environments = [shared]
        if ranks:
            per_node = per_node or ranks
            shared |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "GLOO_SOCKET_IFNAME": "lo"}
            shared |= {"WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": per_node}
            environments = [shared | {"RANK": rank, "LOCAL_RANK": rank % per_node} for rank in range(ranks)]
        arguments = ["train", "--out", str(out), *map(str, flags)]
        self.processes = [
            _PROCESSES.Process(target=_main, args=(arguments, environment, self._log, prepare))
            for environment in environments
        ]
        for process in self.processes:
            process.start()

    @property
    def output(self):
        return self._log.read_text()

    def wait_until(self, condition):
        """Also returns when the run ends."""
        deadline = time.monotonic() + TIMEOUT
        while not condition() and any(process.is_alive() for process in self.processes):
            assert time.monotonic() < deadline, self.output
            time.sleep(0.001)

    def wait_for_step(self, step):
        metrics = self.out / "metrics.jsonl"
        self.wait_until(lambda: metrics.exists() and metrics.read_text().count("\n") >= step)

    def kill(self):
        for process in self.processes:
            process.kill()
        for process in self.processes:
            process.join()

    def finish(self, status=0):
        """Every rank must end with `status`, and none with a traceback. Returns all that they printed."""
        for process in self.processes:
            process.join(TIMEOUT)
        statuses = [process.exitcode for process in self.processes]
        self.kill()
        assert statuses == [status] * len(statuses), self.output
        assert "Traceback" not in self.output, self.output
        return self.output


def _main(arguments, environment, log, prepare):
    os.setsid()  # so that a test can signal the process together with its loader's workers
    os.environ.update({name: str(value) for name, value in environment.items()})
    descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(descriptor, stream)
    torch.set_num_threads(1)
    if prepare:
        prepare()
    sys.argv[1:] = arguments
    cli.main()


def rows(out):
    return [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]


def checkpoints(out):
    """Half-written ones too."""
    return sorted(path.name for path in (out / "checkpoints").iterdir())


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


def train_here(out, *flags):
    """One process's run, in this process. An error that the command would print is raised."""
    cli.app(["train", "--out", str(out), *map(str, flags)], standalone_mode=False)


def weights(folder):
    return load_file(folder / "model.safetensors")


def assert_same_run(got: Path, want: Path):
    """Bit for bit: the export, the last checkpoint's weights, moments and average, and the metrics but for timings."""

    def record(out):
        files = [out / "model.safetensors", *sorted((out / "checkpoints" / checkpoints(out)[-1]).glob("*.safetensors"))]
        timings = dict.fromkeys(
            ("seconds", "images_per_second", "tflops_per_second", "mfu", "data_wait_seconds", "peak_memory_gib")
        )
        return [load_file(path) for path in files], [row | timings for row in rows(out)]

    (got_tensors, got_rows), (want_tensors, want_rows) = record(got), record(want)
    assert got_rows == want_rows
    assert read_trained_on(got) == read_trained_on(want)
    torch.testing.assert_close(got_tensors, want_tensors, rtol=0, atol=0)


def distance(got: Path, want: Path, start: Path):
    """The largest gap between two runs' tensors, as a share of how far training moved that tensor."""
    a, b, initial = weights(got), weights(want), weights(start)
    return torch.stack([(a[name] - b[name]).norm() / (b[name] - initial[name]).norm() for name in initial]).max().item()


def assert_same_to_rounding(got: Path, want: Path, start: Path):
    # Adam is blind to the gradients' scale, so the norms are compared too.
    for got_row, want_row in zip(rows(got), rows(want), strict=True):
        for name in {"step", "loss", "gradient_norm", "held_out_loss"} & want_row.keys():
            assert abs(got_row[name] - want_row[name]) <= 1e-5 * want_row[name], (name, got_row, want_row)
    assert read_trained_on(got) == read_trained_on(want)
    assert distance(got, want, start) < 1e-3
