import json
import threading

import numpy as np
import pytest

import gradientmail as gm
from gradientmail import inspection
from gradientmail.errors import ConfigurationError, CorruptObjectError, MismatchError
from gradientmail.preflight import Preflight, PreflightError, Report, Tolerance
from support.runs import as_bytes, contents, harmed, in_parallel, records, train, wait_until


@pytest.fixture
def run(network, tmp_path):
    """A run with a preflight, whose weights have moved on."""
    founder = network()
    with founder.join(tmp_path / "run") as session:
        train(session, founder.arrays, 2, by=0.25)
    return tmp_path / "run"


def test_an_honest_joiner_takes_the_runs_batch_and_then_its_newest_weights(network, run, tmp_path):
    joiner, newest = network(seed=1), network(seed=2)
    preflight = joiner.preflight(batch=None, revision="v2", report=tmp_path / "report.json")
    joiner.join(run, preflight=preflight).close()
    gm.load(newest.arrays, run)
    assert as_bytes(joiner.arrays) == as_bytes(newest.arrays)
    report = Report.load(tmp_path / "report.json")
    report.validate(inspection.preflight_reference(run))
    assert report.candidate.revision == "v2"


@pytest.mark.parametrize("flaw", [{"slope": 0.1}, {"transposed": True}], ids=str)
def test_a_refused_joiner_leaves_the_run_and_its_own_model_untouched(network, run, flaw):
    joiner = network(seed=1, **flaw)
    before, stored = as_bytes(joiner.arrays), contents(run)
    with pytest.raises(PreflightError, match="the gradient of 'hidden' has a relative error"):
        joiner.join(run)
    assert as_bytes(joiner.arrays) == before
    assert contents(run) == stored


def test_the_founder_starts_the_run_from_its_own_weights_and_not_the_rounded(network, tmp_path):
    founder, reader = network(), network(seed=1)
    founder.join(tmp_path).close()
    gm.load(reader.arrays, tmp_path)
    assert as_bytes(reader.arrays) == as_bytes(founder.arrays) == as_bytes(network().arrays)


def test_a_joiner_without_a_preflight_is_told_to_bring_one(network, run):
    with pytest.raises(MismatchError, match=r"Pass preflight=Preflight\("):
        network().join(run, preflight=None)
    with pytest.raises(MismatchError, match="admits only learners"):
        gm.Learner(network().arrays, mailbox=run).start()


def test_a_node_that_only_closes_rounds_needs_no_preflight(run):
    stop = threading.Event()
    stop.set()
    gm.serve(run, name="server", stop=stop)
    assert contents(run, "learners/server/")


def test_a_preflight_is_not_skipped_in_silence_where_the_run_has_none(network, tmp_path):
    network().join(tmp_path, preflight=None).close()
    with pytest.raises(MismatchError, match="founded without a preflight"):
        network().join(tmp_path)
    with pytest.raises(ConfigurationError, match="founded without a preflight"):
        inspection.preflight_reference(tmp_path)


def test_a_joiner_cannot_loosen_the_runs_tolerance(network, run):
    joiner = network(slope=0.1)
    with pytest.raises(MismatchError, match="Leave tolerance out"):
        joiner.join(run, preflight=joiner.preflight(tolerance=Tolerance(fp32=10)))


def test_a_founder_with_an_unusable_preflight_writes_nothing(network, tmp_path):
    founder = network()
    with pytest.raises(ConfigurationError, match="Give the founder a batch"):
        founder.join(tmp_path, preflight=founder.preflight(batch=None))
    with pytest.raises(ConfigurationError, match="preflight must be"):
        founder.join(tmp_path, preflight=founder.evaluate)
    assert not contents(tmp_path)


@pytest.mark.parametrize(("slope", "admitted"), [(0.0, 2), (0.1, 1)])
def test_of_racing_founders_the_loser_is_checked_against_the_winner(
    network, tmp_path, slope, admitted
):
    both_founding, joined = threading.Barrier(2, timeout=30), []

    def found(model):
        waits = [both_founding.wait]

        def evaluate(adapter, batch):
            if waits:
                waits.pop()()
            return model.evaluate(adapter, batch)

        try:
            model.join(tmp_path, preflight=Preflight(evaluate, model.batch)).close()
        except PreflightError:
            return
        joined.append(model)

    in_parallel(lambda: found(network(0)), lambda: found(network(1, slope=slope)))
    assert len(joined) == admitted
    winner = json.loads((tmp_path / "manifest.json").read_text())["run"]
    assert {key.split("/")[1] for key in contents(tmp_path, "preflight/")} == {winner}


def test_a_founder_that_died_before_the_manifest_does_not_block_the_location(network, tmp_path):
    network().join(tmp_path / "first").close()
    (tmp_path / "second").mkdir()
    (tmp_path / "first/preflight").rename(tmp_path / "second/preflight")
    network(slope=0.1).join(tmp_path / "second").close()
    with pytest.raises(PreflightError):
        network().join(tmp_path / "second")


def test_the_reference_outlives_the_first_keyframe_and_gc(network, tmp_path):
    founder = network()
    with founder.join(tmp_path) as session:
        wait_until(
            lambda: any("/000000000000." not in key for key in frames(tmp_path)),
            meanwhile=lambda: train(session, founder.arrays, by=0.01),
        )
    inspection.gc(tmp_path)
    assert records(tmp_path) and not any("/000000000000." in key for key in frames(tmp_path))
    network(seed=1).join(tmp_path).close()
    with pytest.raises(PreflightError):
        network(slope=0.1).join(tmp_path)


def frames(mailbox):
    return list(contents(mailbox, "keyframes/"))


@pytest.mark.parametrize("how", ["flipped", "truncated", "deleted"])
@pytest.mark.parametrize("name", ["reference.json", "arrays.0.safetensors"])
def test_damage_to_the_reference_is_named_by_verify_and_by_a_joiner(network, run, name, how):
    audit = inspection.verify(run)
    assert audit.ok and not audit.notes
    (path,) = run.glob(f"preflight/*/{name}")
    path.unlink() if how == "deleted" else path.write_bytes(harmed(path.read_bytes(), how))
    assert [run / problem.name for problem in inspection.verify(run).problems] == [path]
    with pytest.raises(CorruptObjectError, match=name):
        network().join(run)


def test_a_fork_keeps_the_preflight_unless_told_not_to(network, run, tmp_path):
    assert inspection.fork(run, tmp_path / "kept").preflight_kept
    assert inspection.verify(tmp_path / "kept").ok
    network(seed=1).join(tmp_path / "kept").close()
    with pytest.raises(PreflightError):
        network(slope=0.1).join(tmp_path / "kept")
    assert not inspection.fork(run, tmp_path / "open", keep_preflight=False).preflight_kept
    network(slope=0.1).join(tmp_path / "open", preflight=None).close()


def test_a_large_reference_travels_in_parts_at_two_bytes_a_parameter(network, tmp_path):
    founder = network(width=1500)
    founder.join(tmp_path).close()
    sizes = [len(data) for data in contents(tmp_path, "preflight/").values()]
    assert len(sizes) == 3
    assert 2.0 < sum(sizes) / sum(map(np.size, founder.arrays.values())) < 2.1
    network(seed=1, width=1500).join(tmp_path).close()
