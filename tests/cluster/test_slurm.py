"""`submit` and `status` on a real Slurm of one node, which listens on loopback alone."""

import json
import os
import shutil
import signal
import subprocess
import sys
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from helpers import (
    ROOT,
    SLOW_READER,
    contents,
    documents,
    files_in,
    is_gone,
    random_texts,
    run,
    started,
    tokens,
    wait_until,
    write_jsonl,
)
from slurm_daemons import one_cluster, slurm, two_clusters

import tokenmill
from tokenmill.cluster.slurm import queued_tasks

pytestmark = pytest.mark.heavy

STORE = 'it\'s a "store" 100% $HOME'


@pytest.fixture(scope="module")
def configuration():
    with one_cluster() as configuration, pytest.MonkeyPatch.context() as patch:
        patch.setenv("SLURM_CONF", configuration)
        yield configuration


@pytest.fixture
def cluster(configuration):
    yield
    slurm("scancel", "--me", env={**os.environ, "SLURM_CONF": configuration})  # or a failed test may hold the node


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


def statuses():
    return json.loads(run("status", STORE, "--json").stdout)


def states():
    return [status["state"] for status in statuses()]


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


def test_a_store_is_classified_and_tokenized_again(job, language_model):
    again = ["build", "single", "-t", "gpt2", "--classify", f"lid={language_model}", "--store-column", "lid.score"]
    run(*again, "-o", "alone")
    run("submit", "--tasks", 3, "--wait", *again, "-o", STORE)
    run("merge", STORE, "-o", "merged")
    assert contents(Path("merged"))[0] == contents(Path("alone"))[0] and Path(STORE, "slurm/lid-lid.176.ftz").exists()


def test_an_export_as_an_array(job):
    export = ["export", "single", "--format", "megatron", "--eos", "--shuffle", "--shards", 5]
    run(*export, "-o", "alone/out")
    export += ["-o", f"{STORE}/out"]
    assert "--shard=" in run("submit", "--tasks", 4, "--dry-run", *export).stdout and not Path(STORE).exists()
    run("submit", "--tasks", 4, "--hold", *export)
    assert "4 pending" in run("status", f"{STORE}/out").stdout
    assert "Cancel them first" in run("submit", "--tasks", 4, *export, "--seed", 1, status=1).stderr
    slurm("scancel", "--state=PENDING")
    run(*export, "--shard", "1/4")
    said = run("submit", "--tasks", 4, "--wait", *export).stderr
    assert "shards 0,2 of 4" in said and "shards 3 of 4" in said and "4 finished" in said
    assert {name: data for name, data in files_in(Path(STORE)).items() if ".slurm/" not in name} == files_in(
        Path("alone")
    )
    assert "Nothing to submit" in run("submit", "--tasks", 4, *export).stderr


@pytest.fixture
def selection(job):
    """The arguments of a selection, of which "alone" is the result."""
    Path("test.txt").write_text(random_texts(7000, max_words=200)[5000].replace("\n", " "))
    arguments = ["select", "single", "single", "--near-dedup", 0.8, "--drop-overlap", "test.txt"]
    run(*arguments, "-o", "alone")
    return [*arguments, "-o", STORE]


def assert_same_as_alone():
    run("merge", STORE, "-o", "merged")
    assert contents(Path("merged")) == contents(Path("alone"))


def test_a_selection_as_an_array_for_each_pass(selection):
    assert (
        "--only-pass=pair" in run("submit", "--tasks", 4, "--dry-run", *selection).stdout and not Path(STORE).exists()
    )
    run("submit", "--tasks", 4, "--hold", *selection)
    assert "pending (check)" in run("status", STORE).stdout
    assert "0 finished, and 4 in the queue" in run("submit", "--tasks", 4, *selection).stderr
    assert "Cancel them first" in run("submit", "--tasks", 4, *selection, "--dedup", status=1).stderr
    slurm("scancel", "--state=PENDING")
    run(*selection, "--shard", "1/4", "--only-pass", "check")
    said = run("submit", "--tasks", 4, "--wait", *selection).stderr
    assert "shards 0,2 of 4, in the pass check" in said and "shards 3 of 4, in the pass copy" in said
    assert "4 finished" in said and "near_duplicate" in said and "test.txt: 1 of 1 item found" in said
    assert "Nothing to submit" in run("submit", "--tasks", 4, *selection, "--overwrite").stderr
    assert_same_as_alone()


def test_a_failed_pass_ends_the_later_ones_and_the_same_command_goes_on(selection):
    text = Path("single/text").read_bytes()
    Path("single/text").write_bytes(bytes(len(text)))
    said = run("submit", "--tasks", 2, "--wait", *selection, status=1).stderr
    assert "text is damaged" in said and "1 shard failed" in said and sorted(states()) == ["failed", "stopped"]
    Path("single/text").write_bytes(text)
    run("submit", "--tasks", 2, "--wait", *selection)
    assert_same_as_alone()


def start_soon(*jobs):
    """Not at once: a node refuses a job that starts in the second in which its last attempt was ended."""
    slurm("scontrol", "update", f"JobId={','.join(map(str, jobs))}", "StartTime=now+2")


def test_the_next_pass_waits_for_a_task_that_requeues_itself(selection):
    run("submit", "--tasks", 1, "--hold", *selection)
    Path("test.txt").rename("saved.txt")
    os.mkfifo("test.txt")  # at which the first task stands still
    jobs = sorted(set(slurm("squeue", "--noheader", "--format=%F").split()), key=int)
    slurm("scontrol", "release", ",".join(jobs))
    with open("test.txt", "w"):
        slurm("scancel", "--batch", "--signal=USR1", jobs[0])
        wait_until(lambda: states() == ["pending"])
    Path("saved.txt").replace("test.txt")
    start_soon(f"{jobs[0]}_0")
    run("submit", "--tasks", 1, "--wait", *selection)
    assert "attempt 2" in Path(STORE, "slurm", f"{jobs[0]}_0.log").read_text()
    assert_same_as_alone()


def test_a_waiting_build_is_not_changed_under_its_tasks(job):
    run("submit", "--tasks", 2, "--hold", *job)
    assert "--max-tokens was None" in run("submit", "--tasks", 2, *job, "--max-tokens", 5, status=1).stderr
    assert "Cancel them first" in run("submit", "--tasks", 2, *job, "--overwrite", status=1).stderr
    slurm("scancel", "--state=PENDING")
    run("submit", "--tasks", 3, "--wait", *job, "--overwrite")
    assert_same_as_a_single_run()


def test_a_warned_task_requeues_itself_although_squeue_fails_once(job, tmp_path, monkeypatch):
    fails_once = '[ -n "$SLURM_JOB_ID" ] && mkdir "failed-$SLURM_JOB_ID" && exit 1'
    (squeue := tmp_path / "squeue").write_text(f'#!/bin/sh\n{fails_once}\nexec {shutil.which("squeue")} "$@"\n')
    squeue.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    Path("hold").touch()
    run("submit", "--tasks", 2, *job)
    (first, _), (second, _) = held_tasks(2)
    assert states() == ["running", "running"]
    assert "2 in the queue" in run("submit", "--tasks", 2, *job).stderr
    slurm("scancel", "--batch", "--signal=USR1", first)  # as before the time limit
    slurm("scancel", "--full", "--signal=TERM", second)
    wait_until(lambda: states() == ["pending", "pending"])
    assert len(list(Path().glob("failed-*"))) == 2
    Path("hold").unlink()
    start_soon(first, second)
    run("submit", "--tasks", 2, "--wait", *job)
    for log in Path(STORE, "slurm").glob("*.log"):
        assert "attempt 2" in log.read_text() and "Resuming" in log.read_text()
    assert_same_as_a_single_run()


def test_a_task_that_is_being_signalled_is_running(job, configuration):
    Path("hold").touch()
    run("submit", "--tasks", 1, *job)
    ((task, _),) = held_tasks(1)
    slurmd = int(Path(configuration).with_name("slurmd.pid").read_text())
    os.kill(slurmd, signal.SIGSTOP)  # the state lasts until it answers
    try:
        slurm("scancel", "--full", "--signal=CONT", task)
        wait_until(lambda: slurm("squeue", "--noheader", f"--jobs={task}", "--format=%T") == "SIGNALING", 5)
        assert states() == ["running"]
    finally:
        os.kill(slurmd, signal.SIGCONT)
    Path("hold").unlink()
    wait_until(lambda: states() == ["finished"])


def preempt(job, partition, state):
    """Runs one task until a job of a higher tier takes its node, and returns that job."""
    Path("hold").touch()
    run("submit", "--tasks", 1, "--partition", partition, *job)
    held_tasks(1)
    urgent = slurm("sbatch", "--parsable", "--partition=urgent", "--exclusive", "--wrap=sleep 300")
    wait_until(lambda: states() == [state])
    Path("hold").unlink()
    return urgent


@pytest.mark.parametrize("partition", ["requeue", "requeue-with-grace"])
def test_preemption_that_requeues(job, partition):
    urgent = preempt(job, partition, "pending")
    assert "Preempted and requeued" in run("status", STORE).stdout
    slurm("scancel", urgent)
    assert "1 in the queue" in run("submit", "--tasks", 1, "--wait", *job).stderr
    (status,) = statuses()
    assert "Resuming" in Path(status["log"]).read_text().partition("attempt 2")[2] and not status["preempted"]
    assert_same_as_a_single_run()


@pytest.mark.parametrize("partition", ["cancel", "cancel-with-grace"])
def test_preemption_that_cancels(job, partition):
    urgent = preempt(job, partition, "failed")
    assert "It was preempted, and Slurm did not requeue it" in run("status", STORE).stdout
    assert statuses()[0]["preempted"] and not slurm("squeue", "--noheader", f"--partition={partition}")
    slurm("scancel", urgent)
    run("submit", "--tasks", 1, "--wait", *job)
    assert "Resuming" in Path(statuses()[0]["log"]).read_text()
    assert_same_as_a_single_run()


def test_killed_and_cancelled_tasks_are_submitted_again(job):
    Path("hold").touch()
    run("submit", "--tasks", 2, *job)
    (_, worker), (second, _) = held_tasks(2)
    os.kill(int(slurm("ps", "-o", "ppid=", worker)), signal.SIGKILL)
    slurm("scancel", second)
    wait_until(lambda: states() == ["failed", "failed"])
    killed, cancelled = statuses()
    assert killed["error"].startswith("It was killed") and cancelled["error"] == "It was cancelled."
    Path("hold").unlink()
    run(*job, "--shard", "0/2")
    assert "shards 1 of 2" in run("submit", "--tasks", 2, "--wait", *job).stderr
    assert_same_as_a_single_run()


def test_a_real_error_is_shown_and_not_retried(job):
    process = run("submit", "--tasks", 2, "--wait", *job[:-4], *job[-2:], status=1)
    assert "row 7001 is bad" in process.stderr and "1 shard failed: 1" in process.stderr
    _, failed = statuses()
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


def test_a_full_queue_is_told_while_sbatch_waits(job, monkeypatch):
    with one_cluster("MaxJobCount=2") as configuration:
        monkeypatch.setenv("SLURM_CONF", configuration)
        slurm("sbatch", "--hold", "--wrap=true")
        with started("submit", "--tasks", 2, *job) as process:
            assert any("sleeping and retrying" in line for line in process.stderr)
            (sbatch,) = process.children()
            process.terminate()
            assert process.wait() == 1 and is_gone(sbatch)
        assert states() == ["not started", "not started"]


def test_every_task_of_a_scattered_array_is_seen(monkeypatch):
    with one_cluster(max_array_size=1000) as configuration:
        monkeypatch.setenv("SLURM_CONF", configuration)
        for indices in ([*range(0, 999, 3)], [number for number in range(999) if number % 7 in (0, 1, 4)]):
            array = slurm("sbatch", "--parsable", "--hold", f"--array={','.join(map(str, indices))}%5", "--wrap=true")
            for _ in range(2):
                tasks = [task for task in queued_tasks(os.getuid(), "test") if task.job.id == int(array)]
                assert sorted(task.array_index for task in tasks) == indices
                slurm("scontrol", "update", f"JobId={array}_21", "TimeLimit=5")  # which gives it a record of its own


def test_another_cluster(job, monkeypatch):
    with two_clusters() as (home, other):
        monkeypatch.setenv("SLURM_CONF", home)
        assert "No cluster 'absent'" in run("submit", "--tasks", 3, "-M", "absent", *job, status=1).stderr
        # Its arrays are smaller than those of the cluster that submits.
        submitted = run("submit", "--tasks", 3, "-M", "other", "--hold", *job).stderr
        assert "on cluster other: shards 0-1 of 3" in submitted and not slurm("squeue", "--noheader")
        assert [(status["state"], status["cluster"]) for status in statuses()] == [("pending", "other")] * 3
        assert "3 in the queue" in run("submit", "--tasks", 3, *job).stderr
        cancel = run("submit", "--tasks", 3, *job, "--overwrite", status=1).stderr.partition("first, with: ")[2]
        assert f"To cancel: {cancel}" in run("status", STORE).stdout
        subprocess.run(cancel, shell=True, check=True)
        assert states() == ["failed"] * 3

        run("submit", "--tasks", 3, "--max-running", 2, "--hold", *job)
        monkeypatch.setenv("SLURM_CONF", other)  # as on its login node, where squeue cannot expand so long an array
        assert [status["cluster"] for status in statuses()] == ["home"] * 3
        subprocess.run(run("status", STORE).stdout.partition("To cancel: ")[2], shell=True, check=True)

        monkeypatch.setenv("SLURM_CONF", home)
        Path("hold").touch()
        run("submit", "--tasks", 2, *job, "--overwrite", env={**os.environ, "SLURM_CLUSTERS": "other"})
        (task, _), _ = held_tasks(2)
        slurm("scancel", "--clusters=other", "--batch", "--signal=USR1", task)
        wait_until(lambda: "Requeuing" in Path(STORE, "slurm", f"{task}.log").read_text())
        after = f"--dependency=afterok:{statuses()[1]['job']}"
        slurm("sbatch", "--clusters=other", after, "--wrap", f"{sys.executable} -m tokenmill merge ./it* -o after")
        Path("hold").unlink()
        run("submit", "--tasks", 2, "--wait", *job)
        wait_until(Path("after/manifest.json").exists)
        assert tokens(tokenmill.load("after")) == tokens(tokenmill.load("single"))


@pytest.fixture
def signed_url(tmp_path):
    """A URL whose server refuses any other signature, and whose file has a bad row."""
    (tmp_path / "rows.jsonl").write_text('{"text": "Grain."}\nbroken\n')

    class Handler(SimpleHTTPRequestHandler):
        def send_head(self):
            return super().send_head() if self.path.endswith("?Signature=s3cret") else self.send_error(403)

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}/rows.jsonl?Signature=s3cret"
        server.shutdown()


def test_a_urls_secret_reaches_the_tasks_and_nobody_else(cluster, signed_url, tmp_path, gpt2, monkeypatch):
    monkeypatch.chdir(tmp_path)
    submit = ["submit", "--tasks", 1, "--wait", "build", signed_url, "-t", "gpt2", "-o", STORE]
    failed = [run(*submit, "--dry-run"), run(*submit, status=1), run("status", STORE), run("status", STORE, "--json")]
    assert "row 2 is bad" in failed[-1].stdout
    for process in [*failed, run(*submit, "--max-bad-rows", 1)]:
        assert "s3cret" not in process.stdout + process.stderr
    holders = [path for path in Path(STORE).rglob("*") if path.is_file() and b"s3cret" in path.read_bytes()]
    assert {path.name: path.stat().st_mode & 0o777 for path in holders} == {"inputs.json": 0o600}
    assert Path(STORE, "slurm/build.sbatch").stat().st_mode & 0o777 == 0o600
