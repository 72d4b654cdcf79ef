import pytest

from mmvto_fast.bench import recording, timing


@pytest.fixture(autouse=True)
def _short_rounds(monkeypatch):
    monkeypatch.setattr(timing, "_ROUND_SECONDS", 0)
    monkeypatch.setattr(recording, "_COPY_BYTES", 2**16)
