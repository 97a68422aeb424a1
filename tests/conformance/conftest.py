import pytest

from tests.conformance import drivers


@pytest.fixture(params=drivers.NAMES)
def driver(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if request.param == "hf_trainer":
        pytest.importorskip("transformers")
    return drivers.load(request.param)
