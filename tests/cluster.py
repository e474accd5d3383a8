"""A real Slurm of three nodes, n1 to n3, in a network namespace of its own."""

import os
import re
import shutil
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import psutil

from outside import SHARED

TOOL = SHARED / "tools" / "slurm-local"
PREEMPTION = """\
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
PartitionName=graceful Nodes=ALL GraceTime=60
PartitionName=harsh Nodes=ALL PreemptMode=CANCEL
PartitionName=urgent Nodes=ALL PriorityTier=10
"""


def can_start():
    return TOOL.exists() and os.geteuid() == 0 and shutil.which("slurmctld", path="/usr/sbin:/sbin")


def until(condition, seconds=60):
    """Returns the condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"not within {seconds} s"
        time.sleep(0.1)
    return value


def has_ended(process):
    try:
        return not process.is_running() or process.status() in (psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD)
    except psutil.NoSuchProcess:
        return True


def slurm(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def field(job, name):
    return re.search(rf"\s{name}=(\S*)", slurm("scontrol", "show", "job", job))[1]


def preempt():
    """A job of a higher tier takes all the nodes for a moment."""
    slurm("sbatch", "--partition=urgent", "--nodes=3", "--exclusive", "--output=/dev/null", "--wrap=true")


@contextmanager
def cluster():
    """Yields the variables under which Slurm's commands reach it."""
    with tempfile.TemporaryDirectory(prefix="slurm-") as name:  # short, for the sake of its sockets
        (folder := Path(name)).chmod(0o755)  # munge wants its socket within everyone's reach
        subprocess.run([TOOL, "start", folder], check=True)
        try:
            with (folder / "slurm.conf").open("a") as conf:
                conf.write(PREEMPTION)
            slurm(TOOL, "run", folder, "scontrol", "reconfigure")
            holder = (folder / "munged.id").read_text().split()[0]
            (folder / "bin").mkdir()
            for program in ("sbatch", "scontrol", "scancel", "sinfo", "squeue"):
                shim = folder / "bin" / program
                shim.write_text(f'#!/bin/sh\nexec nsenter -t {holder} -n {shutil.which(program)} "$@"\n')
                shim.chmod(0o755)
            yield {"SLURM_CONF": str(folder / "slurm.conf"), "PATH": f"{folder / 'bin'}:{os.environ['PATH']}"}
        finally:
            subprocess.run([TOOL, "run", folder, "scancel", "--user=root"])
            subprocess.run([TOOL, "stop", folder])
