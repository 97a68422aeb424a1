import re
import shutil

import pytest
from huggingface_hub import snapshot_download

from perfkit.analysis.summary import summarise
from perfkit.runs.reader import read_run
from tests.rigs.processes import ROOT, run_python

MODEL = "distilbert/distilgpt2"
MODEL_FILES = ["*.json", "merges.txt", "model.safetensors"]
STEPS = 3
TOKENS_A_STEP = 2 * 64


@pytest.fixture(scope="module")
def downloaded():
    try:
        snapshot_download(MODEL, allow_patterns=MODEL_FILES, ignore_patterns="*/*")
    except OSError as error:
        pytest.skip(f"{MODEL} cannot be downloaded: {error}")


@pytest.fixture
def output(tmp_path):
    yield tmp_path / "model"
    shutil.rmtree(tmp_path / "model", ignore_errors=True)


@pytest.mark.parametrize("framework", ["lightning", "accelerate"])
def test_it_fine_tunes_and_reports(framework, downloaded, output, tmp_path):
    script = ROOT / "examples" / f"finetune_{framework}.py"
    env = {"HF_HUB_OFFLINE": 1, "CUDA_VISIBLE_DEVICES": ""}
    done = run_python(script, "--steps", STEPS, "--output", output, cwd=tmp_path, env=env)

    assert f"perfkit: finished, {STEPS} steps" in done.stdout
    # Random weights would give 10.8, the logarithm of the vocabulary's size.
    assert float(re.search(r"Validation loss: (\S+)", done.stdout)[1]) < 7
    assert max(path.stat().st_size for path in output.iterdir()) > 300e6
    assert {path.name for path in tmp_path.iterdir()} == {"model", "perfkit_runs"}
    (folder,) = (tmp_path / "perfkit_runs").iterdir()
    (rank,) = summarise(read_run(folder))["ranks"]
    assert rank["counters"] == {"tokens": STEPS * TOKENS_A_STEP}
    for phase in ("data", "forward", "backward", "optimizer", "validation", "checkpoint"):
        assert rank["phases_s"][phase] > 0, phase
