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


def test_a_run_with_buffers_in_parts_and_in_new_shapes_opens_verifies_and_continues(tmp_path):
    run = shutil.copytree(HERE / "format-1-buffers" / "run", tmp_path / "run")
    expected = json.loads((HERE / "format-1-buffers" / "models.json").read_text())["run"]
    model, adapter = STORED["model_with_buffers"]()
    assert inspection.verify(run).problems == ()

    with gm.Session(adapter, mailbox=run, learner_id="A") as session:
        assert STORED["fingerprint"](model) == expected
        STORED["train_with_buffers"](session, model, 3)

    assert (model["table"][-100], len(model["bank"]), model["left"]) == (8, 8, 1)
    assert inspection.verify(run).problems == ()
