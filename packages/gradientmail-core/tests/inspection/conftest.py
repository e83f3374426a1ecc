import shutil

import pytest

import gradientmail as gm
from support.histories import finished


@pytest.fixture(scope="session")
def originals(tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    finished(root / "whole", retention=gm.Retention(keyframe_every=4), codec="int8")
    sweeping = gm.Retention(seconds=0, keyframe_every=3, checkpoint_every=8)
    finished(root / "swept", steps=44, retention=sweeping)
    return root


@pytest.fixture
def whole(originals, tmp_path):
    """A finished run of 20 steps, from which nothing was swept."""
    return shutil.copytree(originals / "whole", tmp_path / "whole")


@pytest.fixture
def swept(originals, tmp_path):
    """A finished run of 44 steps that swept all it could, with checkpoints at 15 and 31."""
    return shutil.copytree(originals / "swept", tmp_path / "swept")
