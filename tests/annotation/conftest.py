import pytest

from tests.annotation.stand_ins import Studio


@pytest.fixture
def studio(tmp_path, monkeypatch):
    return Studio(tmp_path / "photos", monkeypatch)
