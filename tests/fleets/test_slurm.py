"""The Slurm recipe on a real one-node Slurm, in network and process namespaces of its own."""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from support.runs import records, wait_until

RECIPE = Path(__file__).parents[2] / "examples/fleets/slurm.sbatch"
PROGRAMS = ("slurmctld", "slurmd", "sbatch", "munged", "unshare", "nsenter", "ip")
# When unshare is killed, so is every process in its namespace.
ISOLATED = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]

CONFIGURATION = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
PlugStackConfig={folder}/plugstack.conf
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName={host} NodeAddr=127.0.0.1 CPUs=1
PartitionName=spot Nodes=ALL Default=YES PriorityTier=1
PartitionName=urgent Nodes=ALL PriorityTier=2
"""
# Slurm's daemons listen on every interface, and here loopback is the only one. With no address
# but 127.0.0.1, the C library would resolve nothing for them.
DAEMONS = """
set -e
ip link set lo up
ip address add 127.0.0.2/8 dev lo
munged --force --key-file=munge.key --socket="$PWD/munge.socket" --pid-file="$PWD/munge.pid" \
    --log-file="$PWD/munge.log" --seed-file="$PWD/munge.seed"
slurmctld -D &
slurmd -D &
touch started
wait
"""
# No round is due within so few steps, so only a flush can commit them.
LEARNER = """
import os, time
import numpy as np
import gradientmail as gm

model = {"w": np.zeros(4, np.float32)}
with gm.Session(model, algorithm=gm.DiLoCo(sync_every=1000, fragments=1)) as session:
    for _ in range(7):
        model["w"] += 1
        session.step()
    print("reached", model["w"][0])
    while int(os.environ.get("SLURM_RESTART_COUNT", 0)) < 2:
        try:
            time.sleep(600)
        finally:
            time.sleep(2)  # Stands for a slow link, which Slurm has to wait for.
            print("undisturbed")
"""


@pytest.fixture
def slurm(tmp_path, monkeypatch):
    """Runs one of Slurm's commands in ``tmp_path``, and gives its output."""
    if missing := [name for name in PROGRAMS if not shutil.which(name)]:
        pytest.skip(f"{', '.join(missing)} not on PATH")
    if os.geteuid() or subprocess.run([*ISOLATED, "true"], capture_output=True).returncode:
        pytest.skip("Slurm needs root, and namespaces to keep it off the network")
    for name in [name for name in os.environ if name.startswith(("SLURM_", "SBATCH_"))]:
        monkeypatch.delenv(name)
    # tmp_path may be too long for a socket's name.
    with tempfile.TemporaryDirectory() as name, (tmp_path / "daemons.log").open("w") as log:
        folder, host = Path(name), socket.gethostname().partition(".")[0]
        (folder / "slurm.conf").write_text(CONFIGURATION.format(host=host, folder=folder))
        (folder / "munge.key").write_bytes(os.urandom(128))
        (folder / "munge.key").chmod(0o600)
        monkeypatch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
        daemons = subprocess.Popen(
            [*ISOLATED, "sh", "-c", DAEMONS], cwd=folder, stdout=log, stderr=log
        )

        def run(*command):
            inside = ["nsenter", f"--net=/proc/{daemons.pid}/ns/net", *command]
            return subprocess.check_output(inside, cwd=tmp_path, text=True).strip()

        try:
            wait_until((folder / "started").exists)
            wait_until(lambda: run("sinfo", "--noheader", "--format=%t") == "idle", pause=0.2)
            yield run
        finally:
            daemons.kill()
            daemons.wait()


@pytest.mark.slow
def test_a_requeued_task_flushes_and_comes_back_under_its_id(slurm, tmp_path, monkeypatch):
    (tmp_path / "train.py").write_text(LEARNER)
    monkeypatch.setenv("GRADIENTMAIL_MAILBOX", str(tmp_path / "run"))
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    job = slurm("sbatch", "--parsable", "--array=0", RECIPE) + "_0"
    output = tmp_path / f"slurm-{job}.out"

    def reached(weight):
        return output.exists() and f"reached {weight}" in output.read_text()

    wait_until(lambda: reached(7))
    slurm("sbatch", "--partition=urgent", "--wrap=true")
    wait_until(lambda: reached(14), timeout=120)
    # What Slurm sends ahead of the time limit.
    slurm("scancel", "--batch", "--signal=USR1", job)
    wait_until(lambda: "JobState=COMPLETED" in slurm("scontrol", "show", "job", job), 120, pause=1)

    assert reached(21)
    assert output.read_text().count("undisturbed") == 2
    merged = [entry for record in records(tmp_path / "run") for entry in record.participants]
    assert [(entry.learner, entry.incarnation, entry.steps) for entry in merged] == [
        (f"test-{job}", incarnation, 7) for incarnation in (1, 2, 3)
    ]
