"""Train every trial of the plan on one core, and print the tables."""

import argparse
import json
import logging
import re
import statistics
from pathlib import Path

import torch

from benchmarks.quality.plan import TABLES
from benchmarks.quality.report import markdown, summarize
from benchmarks.quality.text import Text
from benchmarks.record import ROOT, provenance


def save(path: Path, trials: dict[str, dict], origin: dict[str, object]) -> None:
    """Write what is known so far, so that an interrupted benchmark can go on."""
    tables = {table.title: summarize(table, trials) for table in TABLES}
    minutes = round(sum(trial["cpu_seconds"] for trial in trials.values()) / 60, 1)
    text = json.dumps(
        origin | {"cpu_minutes": minutes, "tables": tables, "trials": trials}, indent=1
    )
    text = re.sub(r"\[[-\d.,\s]+\]", lambda numbers: "".join(numbers[0].split()), text)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    partial.write_text(text + "\n")
    partial.replace(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=ROOT / "docs/results/quality.json")
    parser.add_argument("--resume", action="store_true", help="keep the output's finished trials")
    parser.add_argument("--only", default="", help="train the tables with this in their title")
    options = parser.parse_args()
    torch.set_num_threads(1)
    logging.getLogger("gradientmail").setLevel(logging.ERROR)

    origin, text, trials = provenance(), Text(), {}
    if (options.resume or options.only) and options.output.exists():
        planned = {t.key(s) for table in TABLES for t in table.rows.values() for s in table.seeds}
        stored = json.loads(options.output.read_text())["trials"]
        trials = {key: result for key, result in stored.items() if key in planned}
    for table in (table for table in TABLES if options.only.lower() in table.title.lower()):
        for seed in table.seeds:
            for name, trial in table.rows.items():
                if (key := trial.key(seed)) not in trials:
                    trials[key] = {"commit": origin["commit"][:7], **trial.run(text, seed)}
                    loss = statistics.fmean(trials[key]["losses"])
                    print(f"{table.title}: {name}, seed {seed}: {loss:.4f}", flush=True)
                    save(options.output, trials, origin)
        print(f"\n{markdown(table, summarize(table, trials))}\n", flush=True)
    save(options.output, trials, origin)


if __name__ == "__main__":
    main()
