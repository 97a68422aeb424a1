import pytest

from tests.conformance import drivers


@pytest.fixture(params=drivers.NAMES)
def driver(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return drivers.load(request.param)
