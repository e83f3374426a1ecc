import json
import pickle
import random

import numpy as np
import pytest

from gradientmail.errors import ConfigurationError, CorruptObjectError, MismatchError
from gradientmail.preflight import (
    Case,
    Preflight,
    PreflightError,
    Reference,
    Report,
    Tolerance,
    check,
    record,
)
from gradientmail.serialization import DTYPES
from support.runs import as_bytes, harmed


def constant(loss=1.0, **arguments):
    """A preflight that gives the gradients named in capitals, whatever the weights."""
    gradients = {name: arguments.pop(name) for name in list(arguments) if name.isupper()}
    return Preflight(lambda adapter, batch: (loss, gradients), {}, **arguments)


def compared(first, second, dtypes=("F32", "F32")):
    shapes = first.cases["default"].evaluate(None, {})[1]
    ours, theirs = ({n: np.ones(g.shape, DTYPES[d]) for n, g in shapes.items()} for d in dtypes)
    return check(theirs, second, record(ours, first))


@pytest.fixture
def reference(network):
    model = network()
    cases = {
        "whole": Case(model.evaluate, model.batch),
        "half": Case(model.evaluate, {name: array[:8] for name, array in model.batch.items()}),
    }
    return record(model.arrays, Preflight(cases, revision="abc"))


def both_cases(model, **arguments):
    return Preflight({name: Case(model.evaluate) for name in ("whole", "half")}, **arguments)


def test_a_reference_and_a_report_travel_as_files(network, reference, tmp_path):
    reference.save(tmp_path / "reference")
    port = network(seed=1)
    preflight = both_cases(port, report=tmp_path / "new" / "report.json")
    report = check(port.arrays, preflight, Reference.load(tmp_path / "reference"))
    assert report.passed and Report.load(preflight.report) == report
    report.validate(reference)
    stored = json.loads(preflight.report.read_text())
    assert stored["reference"] == {"framework": "numpy", "revision": "abc", "precision": "fp32"}
    assert "necessary and not sufficient" in stored["caveat"]
    assert len({case["input"] for case in stored["cases"].values()}) == 2


def test_a_damaged_or_absent_reference_file_is_named(reference, tmp_path):
    reference.save(path := tmp_path / "saved")
    path.write_bytes(harmed(path.read_bytes(), "flipped"))
    with pytest.raises(CorruptObjectError, match="saved"):
        Reference.load(path)
    with pytest.raises(ConfigurationError, match="Cannot read"):
        Reference.load(tmp_path / "absent")


def test_a_missing_case_an_unknown_case_and_another_input_each_fail(network, reference):
    port = network()
    cases = {"half": Case(port.evaluate, port.batch), "extra": Case(port.evaluate, port.batch)}
    missing, other, unknown = check(port.arrays, Preflight(cases), reference).problems
    assert "'whole' is missing" in missing
    assert "'half' has another input" in other
    assert "no case 'extra'" in unknown


@pytest.mark.parametrize(
    ("edit", "problem"),
    [
        (lambda r: r["cases"].pop("half"), "'half' is missing"),
        (lambda r: r["cases"]["half"].update(input="0" * 64), "another input"),
        (lambda r: r["cases"]["half"]["gradients"].pop("head"), "lacks the gradient of 'head'"),
        (lambda r: r["cases"]["half"]["loss_error"].update(relative=0.5), "the loss has"),
        (lambda r: r["cases"]["half"]["gradients"].update(head=None), "is not finite"),
        (lambda r: r.update(spec="0" * 64), "another reference"),
    ],
)
def test_validation_goes_by_the_figures_and_not_the_verdict(
    network, reference, tmp_path, edit, problem
):
    port = network()
    report = json.loads(check(port.arrays, both_cases(port), reference).to_json())
    edit(report)
    (tmp_path / "report").write_text(json.dumps(report))
    assert report["passed"]
    with pytest.raises(PreflightError, match=problem) as caught:
        Report.load(tmp_path / "report").validate(reference)
    assert pickle.loads(pickle.dumps(caught.value)).report == caught.value.report


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_what_is_not_finite_fails_and_never_reaches_the_json(value, tmp_path):
    ones = np.ones(2000)
    report = compared(constant(W=ones), constant(value, W=np.append(ones[1:], value)))
    assert report.problems == ("the loss is not finite", "the gradient of 'W' is not finite")
    json.loads(report.to_json(), parse_constant=pytest.fail)
    (tmp_path / "report").write_text(report.to_json().replace('"loss": null', '"loss": NaN'))
    with pytest.raises(ConfigurationError, match="not a preflight report"):
        Report.load(tmp_path / "report")
    with pytest.raises(ConfigurationError, match="not finite"):
        compared(constant(W=ones * value), constant(W=ones))


@pytest.mark.parametrize(
    ("dtypes", "stated", "error", "passes"),
    [
        (("F32", "F32"), None, 0.002, True),
        (("F32", "F64"), None, 0.01, False),
        (("F32", "F16"), None, 0.1, True),
        (("F32", "F16"), None, 0.18, False),
        (("BF16", "F32"), None, 0.18, True),
        (("F32", "F32"), "bf16", 0.18, True),
        (("BF16", "BF16"), None, 0.3, False),
    ],
)
def test_the_limit_is_that_of_the_coarser_side(dtypes, stated, error, passes):
    off = constant(W=np.full(4, 1 + error), precision=stated)
    assert compared(constant(W=np.ones(4)), off, dtypes).passed is passes


def test_an_absolute_limit_refuses_what_the_relative_one_admits():
    exact, off = np.full(4, 1000.0), constant(W=np.full(4, 1001.0))
    assert compared(constant(W=exact), off).passed
    report = compared(constant(W=exact, tolerance=Tolerance(absolute=0.5)), off)
    assert report.problems == ("the gradient of 'W' has an absolute error of 1 (the limit is 0.5)",)


def test_rounding_in_a_gradient_of_zero_passes_and_a_real_gradient_there_does_not():
    ones = np.ones(4)
    first = constant(W=ones, B=1e-8 * ones)
    assert compared(first, constant(W=ones, B=-1e-8 * ones)).passed
    assert not compared(first, constant(W=ones, B=0.01 * ones)).passed
    assert not compared(constant(W=0 * ones), constant(W=1e-6 * ones)).passed


def test_the_worst_tensors_are_named_first_and_the_rest_are_counted():
    names = "ABCDEFG"
    off = constant(**{name: np.full(2, 2.0 + rank) for rank, name in enumerate(names)})
    *worst, rest = compared(constant(**dict.fromkeys(names, np.ones(2))), off).problems
    assert [line.split("'")[1] for line in worst] == list("GFEDC")
    assert rest == "and 2 more of 7 gradients"


@pytest.mark.parametrize("where", [np.s_[:], np.s_[7], np.s_[:, 7], np.s_[-1, -1]], ids=str)
def test_a_sketch_measures_an_error_within_a_tenth_wherever_it_lies(where):
    gradient, noise = np.random.default_rng(0).normal(size=(2, 200, 1024))
    wrong = gradient.copy()
    wrong[where] += noise[where] + 1
    found = compared(constant(W=gradient), constant(W=wrong)).cases["default"].gradients["W"]
    truth = np.linalg.norm(wrong - gradient) / np.linalg.norm(gradient)
    assert found.relative == pytest.approx(truth, rel=0.1)


def test_a_head_of_zeros_does_not_hide_the_layers_before_it(network):
    founder, port = network(), network(slope=0.1)
    founder.arrays["head"][:] = 0
    report = check(port.arrays, port.preflight(), record(founder.arrays, founder.preflight()))
    assert report.cases["default"].gradients["hidden"].relative > 0.05


def test_a_function_that_does_not_repeat_itself_cannot_be_the_reference():
    noise = np.random.default_rng(0)
    preflight = Preflight(lambda adapter, batch: (1.0, {"w": noise.normal(size=4)}), {})
    with pytest.raises(ConfigurationError, match="no dropout"):
        record({"w": np.ones(4)}, preflight)


def test_a_function_that_fails_leaves_weights_buffers_batch_and_random_state_as_they_were():
    arrays = {"w": np.full(4, 0.1), "count": np.array(3)}
    reference = record(arrays, Preflight(lambda *_: (1.0, {"w": np.ones(4)}), {"x": [1.0]}))

    def meddle(adapter, batch):
        for array in (*arrays.values(), batch["x"]):
            array += random.randint(1, 9) + np.random.randint(9)
        raise KeyError("y")

    before = as_bytes(arrays), random.getstate(), pickle.dumps(np.random.get_state())
    with pytest.raises(KeyError):
        check(arrays, Preflight(meddle), reference)
    assert (as_bytes(arrays), random.getstate(), pickle.dumps(np.random.get_state())) == before
    assert reference.batches["default"]["x"] == [1.0]


def test_a_model_of_other_tensors_is_told_which(network, reference):
    port = network(width=4)
    with pytest.raises(MismatchError, match=r"'head' \(4,\) trainable is only here"):
        check(port.arrays, both_cases(port), reference)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((None, {}), "needs a function"),
        ((print, np.ones(3)), "dict of arrays"),
        ((print, {"text": ["a", "b"]}), "'text' in the preflight batch"),
        ((print, {"ragged": [[1], [1, 2]]}), "'ragged' in the preflight batch"),
        (({},), "Give Preflight"),
        ((lambda *_: 1.0, {}), r"returns \(loss, gradients"),
        ((lambda *_: (np.ones(2), {}), {}), "one number"),
        ((lambda *_: (1.0, {"w": np.ones((3, 2))}), {}), r"shape \(2, 3\) for 'w'"),
    ],
)
def test_bad_arguments_and_results_are_explained(arguments, words):
    with pytest.raises(ConfigurationError, match=words):
        record({"w": np.ones((2, 3))}, Preflight(*arguments))
