"""Locks, against holders that are alive, suspended, dead, or on another machine."""

import multiprocessing
import os
import signal
import socket
import time

import pytest
from helpers import documents, random_texts, wait_until

import tokenmill
from tokenmill.writers.disk import publishing
from tokenmill.writers.disk.publishing import LockLost, locked, require_locks

FORK = multiprocessing.get_context("fork")


@pytest.fixture(autouse=True)
def short_times(monkeypatch):
    for name, seconds in {"LEASE_S": 2, "HEARTBEAT_S": 0.05, "PATIENCE_S": 0.3}.items():
        monkeypatch.setattr(publishing, name, seconds)


def as_another_machine():
    socket.gethostname = lambda: "elsewhere"


@pytest.fixture
def holder(tmp_path):
    processes = []

    def hold(is_elsewhere):
        if is_elsewhere:
            as_another_machine()
        with locked(tmp_path / ".lock"):
            time.sleep(60)

    def start(is_elsewhere):
        processes.append(FORK.Process(target=hold, args=[is_elsewhere]))
        processes[-1].start()
        wait_until(lambda: (tmp_path / ".lock").exists() and (tmp_path / ".lock").read_text())
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.join()


@pytest.mark.parametrize(("is_elsewhere", "number"), [(False, 0), (True, 0), (False, signal.SIGSTOP)])
def test_a_second_build_is_refused(is_elsewhere, number, holder, tmp_path):
    os.kill(holder(is_elsewhere).pid, number)
    with pytest.raises(tokenmill.TokenmillError, match="Another build is writing"):
        tokenmill.build(documents(["mill"]), tmp_path, tokenize=False)


@pytest.mark.parametrize("is_elsewhere", [False, True])
@pytest.mark.heavy
def test_a_dead_holders_lock_is_taken(is_elsewhere, holder, tmp_path):
    holder(is_elsewhere).kill()  # and not reaped
    time.sleep(0.1)
    with locked(tmp_path / ".lock", "refused"):
        require_locks()
    assert not os.listdir(tmp_path)


def test_so_is_one_without_a_name(tmp_path):
    (tmp_path / ".lock").touch()
    with locked(tmp_path / ".lock", "refused"):
        assert (tmp_path / ".lock").read_text()


def test_a_holder_that_has_lost_its_lock_stops(holder, tmp_path):
    with locked(tmp_path / ".lock"):
        (tmp_path / ".lock").unlink()
        holder(is_elsewhere=True)
        with pytest.raises(LockLost):
            require_locks()


def test_two_machines_make_one_plan(build, tmp_path):
    store, plans = build(documents(random_texts(500))), tmp_path / "plans"

    def mix():
        return tokenmill.mix(store, tokens="5M", shuffle=True, plan_folder=plans, quiet=True)

    other = FORK.Process(target=lambda: as_another_machine() or mix())
    other.start()
    rows = mix()
    other.join()
    assert other.exitcode == 0 and os.listdir(plans) == [rows.plan_path.name]
