import pytest

from tests.support.hub import Hub


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with Hub(tmp_path / "cache") as hub:
        hub.stand_in(monkeypatch)
        yield hub
