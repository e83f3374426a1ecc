"""The examples, run as their users run them."""

import asyncio
import codecs
import contextlib
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import gradientmail as gm
from gradientmail.clock import MonotonicClock
from gradientmail.protocol import Exchange

EXAMPLES = Path(__file__).parents[2] / "examples"
TEXT = "".join(f"Line {number}: the naïve café costs 3 €.\n" for number in range(50))


def run_together(*commands):
    """Run the scripts at once, and return what each printed."""
    with contextlib.ExitStack() as stack:
        processes = []
        for script, *arguments in commands:
            process = subprocess.Popen(
                [sys.executable, EXAMPLES / script, *map(str, arguments)],
                env={**os.environ, "OMP_NUM_THREADS": "1"},
                stdout=subprocess.PIPE,
                text=True,
            )
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        outputs = [process.communicate(timeout=280)[0] for process in processes]
    assert [process.returncode for process in processes] == [0] * len(commands), outputs
    return outputs


def losses(output):
    return [tuple(map(float, m)) for m in re.findall(r"([\d.]+) before, ([\d.]+) after", output)]


def shared_rounds(mailbox):
    exchange = Exchange(gm.open_mailbox(mailbox), clock=MonotonicClock())
    return sum(len(record.participants) == 2 for record in asyncio.run(exchange.rounds_after(-1)))


@pytest.fixture
def both_frameworks():
    pytest.importorskip("torch")
    pytest.importorskip("mlx.core")


@pytest.fixture
def read(tmp_path):
    corpus = runpy.run_path(EXAMPLES / "gpt/corpus.py")["Corpus"]

    def read(raw):
        if raw is not None:
            (tmp_path / "text").write_bytes(raw)
        return corpus(tmp_path / "text").data.tobytes().decode()

    return read


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
def test_the_reader_gives_the_same_text_however_it_was_saved(read, encoding, line_end):
    assert read(TEXT.replace("\n", line_end).encode(encoding)) == TEXT


@pytest.mark.parametrize(
    ("raw", "words"),
    [
        (None, "Cannot read"),
        (b"", "too short"),
        (b"PK\0\0\xff" * 999, "not plain text"),
        (codecs.BOM_UTF8 + b"\xff", "not valid utf-8 at byte 3"),
    ],
    ids=["missing", "empty", "binary", "damaged"],
)
def test_the_reader_says_why_a_file_will_not_do(read, raw, words):
    with pytest.raises(SystemExit, match=words):
        read(raw)


@pytest.mark.slow
def test_the_demo_trains_one_model_on_a_text_saved_by_windows(both_frameworks, tmp_path):
    text = tmp_path / "my téxt.txt"
    text.write_text(TEXT * 40, encoding="utf-16", newline="\r\n")
    (output,) = run_together(["gpt/demo.py", "--text", text, "--seconds", 6])
    in_torch, in_mlx = losses(output)
    assert in_torch == pytest.approx(in_mlx, abs=0.01)
    assert in_torch[1] < in_torch[0] / 2
    assert "Both hold the same bytes" in output


@pytest.mark.slow
def test_the_demo_has_learner_scripts_that_run_alone_on_s3(both_frameworks, moto_url):
    options = (moto_url, "--seconds", 4, "--learners", 2)
    for output in run_together(["gpt/train_torch.py", *options], ["gpt/train_mlx.py", *options]):
        ((before, after),) = losses(output)
        assert after < before - 1
    assert shared_rounds(moto_url) > 0


@pytest.mark.parametrize(
    ("flaw", "words"),
    [
        ({"digest": "b"}, "different weights"),
        ({"after": 6.0}, "did not fall"),
        ({"after": float("nan")}, "did not fall"),
    ],
)
def test_the_demo_fails_unless_the_learners_agree_and_improved(monkeypatch, flaw, words):
    monkeypatch.syspath_prepend(EXAMPLES / "gpt")
    demo = runpy.run_path(EXAMPLES / "gpt/demo.py")
    good = {"shared_rounds": 3, "before": 5.0, "after": 2.0, "digest": "a"}
    demo["conclude"]({"torch": demo["Status"](**good), "mlx": demo["Status"](**good)})
    with pytest.raises(SystemExit, match=words):
        demo["conclude"]({"torch": demo["Status"](**good), "mlx": demo["Status"](**good | flaw)})


@pytest.mark.slow
def test_the_cnn_scores_the_same_in_fresh_models_of_both_frameworks(both_frameworks, tmp_path):
    pytest.importorskip("sklearn")
    scripts = ("cnn/train_torch.py", "cnn/train_mlx.py")
    run_together(*([script, tmp_path, "--learners", 2] for script in scripts))
    outputs = run_together(*([script, tmp_path, "--score"] for script in scripts))
    in_torch, in_mlx = (float(output.split()[-1]) for output in outputs)
    assert in_torch == pytest.approx(in_mlx, abs=0.003)
    assert in_torch > 0.95
    assert shared_rounds(tmp_path) > 0


@pytest.mark.slow
def test_lora_on_two_nodes_gives_an_adapter_that_loads_in_plain_peft(tmp_path):
    peft = pytest.importorskip("peft")
    example = runpy.run_path(EXAMPLES / "lora/finetune.py")
    base, tokenizer = example["load_base"]("HuggingFaceTB/SmolLM2-135M-Instruct")
    command = ("lora/finetune.py", tmp_path / "run", "--learners", 2, "--steps", 12)
    outputs = run_together([*command, "--save", tmp_path / "adapter"], command)
    ((before, after),) = losses(outputs[0])
    loaded = peft.PeftModel.from_pretrained(base, tmp_path / "adapter")
    held_out = example["load_texts"]()[1]
    assert example["evaluate"](loaded, tokenizer, held_out) == pytest.approx(after, abs=1e-3)
    assert after < 0.8 * before
    assert shared_rounds(tmp_path / "run") > 0
