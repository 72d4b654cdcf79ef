"""Saves a run's finished steps when an exception ends it.

When one rank of several raises, the others are waiting for it in a collective, and their main threads can do nothing.
So the rank raises an alarm in the rendezvous store, and threads that watch for it do the saving: rank 0's alone where
the state is replicated, and all of them, in a process group of their own, where it is sharded.
"""

import json
import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import cast

import torch.distributed as dist

from mmvto_fast.formats import shortened
from mmvto_fast.training.ranks import PATIENCE, Ranks
from mmvto_fast.training.run import Run

POLL_SECONDS = 0.5


@contextmanager
def saving_on_failure(run: Run) -> Iterator[None]:
    alarm = _Alarm(run) if run.ranks.count > 1 else None
    try:
        yield
    except Exception as error:
        if alarm is None:
            run.rescue(run.position.step, run.ranks)
        elif first_failure := alarm.sound(error):
            raise OSError(first_failure) from error
        raise
    finally:
        if alarm:
            alarm.close()


class _Alarm:
    def __init__(self, run: Run) -> None:
        self._run, ranks = run, run.ranks
        prefix = ranks.on_leader(lambda: uuid.uuid4().hex)  # a store may outlive a restart
        self._store = dist.PrefixStore(prefix, ranks.store)  # type: ignore[attr-defined]
        self._savers = Ranks(ranks.device)
        if run.recipe.parallel == "fsdp":
            group = cast(dist.ProcessGroup, dist.new_group(backend="gloo", timeout=PATIENCE))
            self._savers = replace(ranks, group=group)
        self._is_saver = ranks.is_leader or self._savers.count > 1
        self._closed = threading.Event()
        self._watcher = threading.Thread(target=self._watch, daemon=True)
        self._watcher.start()

    def sound(self, error: Exception) -> str | None:
        """Wait for the save. Returns what went wrong on another rank, if that came first and differs."""
        rank, cause = self._run.ranks.index, shortened(str(error))
        first = json.dumps([self._run.step_reached, rank, cause])
        with suppress(dist.DistError):  # the store has gone with its process
            first = self._store.compare_set("failure", "", first).decode()
            if self._is_saver:
                self._watcher.join(PATIENCE.total_seconds())
            elif self._run.has_steps_to_save:
                self._store.wait(["saved"], PATIENCE)
        _, rank, first_cause = json.loads(first)
        return None if first_cause == cause else f"rank {rank} failed: {first_cause}"

    def close(self) -> None:
        self._closed.set()
        self._watcher.join(POLL_SECONDS)

    def _watch(self) -> None:
        with suppress(dist.DistError):
            while self._is_saver and not self._closed.wait(POLL_SECONDS):
                if self._store.check(["failure"]):
                    try:
                        return self._run.rescue(json.loads(self._store.get("failure"))[0], self._savers)
                    finally:
                        self._store.set("saved", "")
