"""`submit` and `status` on a real Slurm of one node, which listens on loopback alone."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from helpers import ROOT, SLOW_READER, contents, documents, random_texts, run, wait_until, write_jsonl

import tokenmill

pytestmark = pytest.mark.heavy

CONFIGURATION = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
AuthInfo=socket={folder}/munge.sock,cred_expire=5
SlurmUser=root
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
MaxArraySize=3
NodeName={host} NodeAddr=127.0.0.1 CPUs=4
PartitionName=main Nodes=ALL Default=YES
"""
STORE = 'it\'s a "store" 100% $HOME'


def slurm(*command):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True).stdout.strip()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.fixture(scope="module")
def cluster():
    if os.getuid() or not shutil.which("slurmctld"):
        pytest.skip("Slurm's daemons need root, with which scripts/test --all installs them")
    with tempfile.TemporaryDirectory() as name, pytest.MonkeyPatch.context() as patch:  # a socket's path must be short
        folder, host = Path(name), socket.gethostname().partition(".")[0]
        (folder / "key").write_bytes(os.urandom(128))
        (folder / "slurm.conf").write_text(
            CONFIGURATION.format(host=host, folder=folder, ports=[free_port(), free_port()])
        )
        patch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
        files = {"socket": "munge.sock", "key-file": "key", "pid-file": "munged.pid", "seed-file": "seed"}
        daemons = [subprocess.Popen(["munged", "-Ff", *(f"--{flag}={folder / file}" for flag, file in files.items())])]
        try:
            wait_until((folder / "munge.sock").exists)
            daemons += [subprocess.Popen([daemon, "-D"]) for daemon in ("slurmctld", "slurmd")]
            wait_until(lambda: slurm("sinfo", "--noheader", "--format=%t") == "idle")
            yield
        finally:
            slurm("scancel", "--partition=main")
            for daemon in reversed(daemons):
                daemon.terminate()
                daemon.wait()


@pytest.fixture
def job(cluster, tmp_path, gpt2, monkeypatch):
    """The arguments of a build over one file of four pieces, and the store that a single run makes of it."""
    (folder := tmp_path / "my 'data'").mkdir()
    monkeypatch.chdir(folder)
    Path("my reader.py").write_text(SLOW_READER)
    source = write_jsonl(folder / "rows $1.jsonl", documents(random_texts(7000, max_words=200)))
    source.write_bytes(source.read_bytes() + b"broken\n")
    arguments = ["build", source.name, "-t", "gpt2", "--corpus", "my reader.py:Slow", "--max-bad-rows", 1]
    run(*arguments, "-o", "single")
    return [*arguments, "-o", STORE]


def states():
    return [status["state"] for status in json.loads(run("status", STORE, "--json").stdout)]


def held_tasks(count):
    """The job and the worker of each task that has reached the row at which it holds."""
    wait_until(lambda: len(list(Path().glob("held-*"))) == count)
    return sorted(path.name.split("-")[1:] for path in Path().glob("held-*"))


def assert_same_as_a_single_run():
    run("merge", STORE, "-o", "merged")
    assert contents(Path("merged")) == contents(Path("single"))


def test_arrays_over_one_file_with_no_network(job):
    offline = "--export=ALL,HF_HUB_OFFLINE=1,HF_HOME=absent,TOKENMILL_CACHE=absent"
    process = run("submit", "--tasks", 5, "--cpus-per-task", 1, "--time", 10, offline, "--wait", *job)
    assert "shards 0-2 of 5" in process.stderr and "shards 3-4 of 5" in process.stderr
    assert {tokenmill.load(part).manifest["run"]["workers"] for part in Path(STORE, "parts").iterdir()} == {1}
    assert "Nothing to submit" in run("submit", "--tasks", 5, "--wait", *job).stderr
    assert "--seed was 0" in run("submit", "--tasks", 5, *job, "--seed", 1, status=1).stderr
    assert "invalid partition" in run("submit", "--tasks", 5, "-p", "absent", *job, "--overwrite", status=1).stderr
    assert "1 bad row left out" in process.stderr
    assert_same_as_a_single_run()


def test_a_waiting_build_is_not_changed_under_its_tasks(job):
    run("submit", "--tasks", 2, "--hold", *job)
    assert "--max-tokens was None" in run("submit", "--tasks", 2, *job, "--max-tokens", 5, status=1).stderr
    assert "Cancel them first" in run("submit", "--tasks", 2, *job, "--overwrite", status=1).stderr
    slurm("scancel", "--state=PENDING")
    run("submit", "--tasks", 3, "--wait", *job, "--overwrite")
    assert_same_as_a_single_run()


def test_a_warned_task_requeues_itself(job):
    Path("hold").touch()
    run("submit", "--tasks", 2, *job)
    (first, _), (second, _) = held_tasks(2)
    assert states() == ["running", "running"]
    assert "2 in the queue" in run("submit", "--tasks", 2, *job).stderr
    slurm("scancel", "--batch", "--signal=USR1", first)  # as before the time limit
    slurm("scancel", "--full", "--signal=TERM", second)  # as on preemption
    wait_until(lambda: states() == ["pending", "pending"])
    Path("hold").unlink()
    # Not at once: a node refuses a job that starts in the second in which its last attempt was ended.
    slurm("scontrol", "update", f"JobId={first},{second}", "StartTime=now+2")
    run("submit", "--tasks", 2, "--wait", *job)
    for log in Path(STORE, "slurm").glob("*.log"):
        assert "attempt 2" in log.read_text() and "Resuming" in log.read_text()
    assert_same_as_a_single_run()


def test_killed_and_cancelled_tasks_are_submitted_again(job):
    Path("hold").touch()
    run("submit", "--tasks", 2, *job)
    (_, worker), (second, _) = held_tasks(2)
    os.kill(int(slurm("ps", "-o", "ppid=", worker)), signal.SIGKILL)
    slurm("scancel", second)
    wait_until(lambda: states() == ["failed", "failed"])
    Path("hold").unlink()
    run(*job, "--shard", "0/2")
    assert "shards 1 of 2" in run("submit", "--tasks", 2, "--wait", *job).stderr
    assert_same_as_a_single_run()


def test_a_real_error_is_shown_and_not_retried(job):
    process = run("submit", "--tasks", 2, "--wait", *job, "--max-bad-rows", 0, status=1)
    assert "row 7001 is bad" in process.stderr and "1 shard failed: 1" in process.stderr
    _, failed = json.loads(run("status", STORE, "--json").stdout)
    assert "row 7001 is bad" in failed["error"] and Path(failed["log"]).read_text().count(", attempt ") == 1
    assert "invalid partition" in run("submit", "--tasks", 2, "--partition", "absent", *job, status=1).stderr


def test_requeues_are_bounded(job):
    Path("hold").touch()
    run("submit", "--tasks", 1, "--export=ALL,SLURM_RESTART_COUNT=10", *job)
    ((task, _),) = held_tasks(1)
    slurm("scancel", "--batch", "--signal=USR1", task)
    wait_until(lambda: states() == ["failed"])
    assert "requeued 10 times" in run("status", STORE).stdout


def test_the_plain_sbatch_example(job, monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    write_jsonl(Path("in.jsonl"), documents(random_texts(50)))
    run("build", "in.jsonl", "-o", "single", "-t", "gpt2", "--overwrite")
    script = (ROOT / "examples/shards.sbatch").read_text().replace("0-3", "0-2").replace("/4", "/3")  # MaxArraySize
    subprocess.run(["sbatch", "--wait", "/dev/stdin", "in.jsonl", STORE, "gpt2"], input=script.encode(), check=True)
    assert_same_as_a_single_run()
