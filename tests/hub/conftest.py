import pytest

from tests.hub.stand_in import StandInHub


@pytest.fixture(autouse=True)
def hub(monkeypatch, tmp_path_factory):
    with StandInHub() as server:
        server.serve_this_process(monkeypatch, tmp_path_factory.mktemp("home"))
        yield server
