import json
import runpy
import shutil
from pathlib import Path

import pytest

import gradientmail as gm
from gradientmail import inspection

HERE = Path(__file__).parent
STORED = runpy.run_path(str(HERE / "stored_runs.py"))


@pytest.mark.parametrize("codec", STORED["CODECS"])
def test_a_run_of_format_1_opens_verifies_and_continues(tmp_path, codec):
    run = shutil.copytree(HERE / "format-1" / codec, tmp_path / "run")
    expected = json.loads((HERE / "format-1" / "models.json").read_text())[codec]
    model = STORED["fresh_model"]()
    assert inspection.verify(run).problems == ()

    with gm.Session(model, mailbox=run, learner_id="A") as session:
        assert (STORED["fingerprint"](model), session.algorithm.codec) == (expected, codec)
        STORED["train"](session, model, 4, seed=4)

    assert session.progress.steps == 17 + 4
    assert inspection.verify(run).problems == ()
