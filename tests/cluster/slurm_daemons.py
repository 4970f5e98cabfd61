"""Real Slurm clusters of one node, which listen on loopback alone."""

import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
from helpers import wait_until

HOST = socket.gethostname().partition(".")[0]
CONFIGURATION = """
ClusterName={name}
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
AuthInfo=socket={munge},cred_expire=5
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
SchedulerParameters=sched_interval=1,batch_sched_delay=0,bf_interval=1
MaxArraySize={max_array_size}
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
NodeName={host} NodeAddr=127.0.0.1 CPUs=4
PartitionName=main Nodes=ALL Default=YES
PartitionName=cancel Nodes=ALL PreemptMode=CANCEL
PartitionName=cancel-with-grace Nodes=ALL PreemptMode=CANCEL GraceTime=2
PartitionName=requeue Nodes=ALL PreemptMode=REQUEUE
PartitionName=requeue-with-grace Nodes=ALL PreemptMode=REQUEUE GraceTime=2
PartitionName=urgent Nodes=ALL PriorityTier=2
"""
DATABASE_CONFIGURATION = """
AuthInfo=socket={munge}
DbdHost=localhost
DbdAddr=127.0.0.1
DbdPort={port}
CommunicationParameters=NoInAddrAny
SlurmUser=root
PidFile={folder}/slurmdbd.pid
StorageType=accounting_storage/mysql
StorageHost=127.0.0.1
StoragePort={storage_port}
StorageUser=root
"""


def slurm(*command, **options):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, **options).stdout.strip()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def is_listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


class Site(ExitStack):
    """Daemons that share a key, and are stopped together."""

    def __init__(self, *programs):
        super().__init__()
        if os.getuid() or not all(map(shutil.which, programs)):
            pytest.skip(f"this needs root, with which scripts/test --all installs {' and '.join(programs)}")
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory()))  # a socket's path must be short
        self.munge = self.folder / "munge.sock"

    def start(self, *command, **options):
        daemon = self.enter_context(subprocess.Popen(command, **options))
        self.callback(daemon.terminate)

    def start_munge(self):
        (self.folder / "key").write_bytes(os.urandom(128))
        files = {"socket": self.munge.name, "key-file": "key", "pid-file": "munged.pid", "seed-file": "seed"}
        self.start("munged", "-Ff", *(f"--{flag}={self.folder / file}" for flag, file in files.items()))
        wait_until(self.munge.exists)

    def start_database(self):
        """Starts slurmdbd, through which clusters find each other, and returns the settings that lead to it."""
        port, storage_port = free_port(), free_port()
        options = ["--no-defaults", "--user=root", f"--datadir={self.folder}/database", "--skip-grant-tables"]
        (self.folder / "database").mkdir()
        listen = ["--bind-address=127.0.0.1", f"--port={storage_port}", f"--socket={self.folder}/database.sock"]
        self.start("mariadbd", *options, *listen)
        wait_until(lambda: is_listening(storage_port))
        path = self.folder / "slurmdbd.conf"
        path.touch(mode=0o600)
        path.write_text(
            DATABASE_CONFIGURATION.format(munge=self.munge, folder=self.folder, port=port, storage_port=storage_port)
        )
        self.start("slurmdbd", "-D", env={**os.environ, "SLURM_CONF": str(self.folder / "slurm.conf")})
        wait_until(lambda: is_listening(port))
        settings = {"Type": "accounting_storage/slurmdbd", "Host": "127.0.0.1", "Port": port, "Pass": self.munge}
        return [f"AccountingStorage{name}={value}" for name, value in settings.items()]

    def start_cluster(self, name, settings, max_array_size=3):
        """Starts a cluster, and returns the value of SLURM_CONF that reaches it."""
        (folder := self.folder / name).mkdir()
        place = {"name": name, "host": HOST, "folder": folder, "ports": [free_port(), free_port()], "munge": self.munge}
        text = CONFIGURATION.format(**place, max_array_size=max_array_size)
        (folder / "slurm.conf").write_text(text + "".join(f"{line}\n" for line in settings))
        environment = {**os.environ, "SLURM_CONF": str(folder / "slurm.conf")}
        for daemon in ("slurmctld", "slurmd"):
            self.start(daemon, "-D", env=environment)
        wait_until(lambda: slurm("sinfo", "--noheader", "--format=%t", env=environment) == "idle")
        self.callback(wait_until, lambda: not slurm("squeue", "--noheader", env=environment))
        self.callback(slurm, "scancel", "--me", env=environment)
        return environment["SLURM_CONF"]


@contextmanager
def one_cluster(*settings, **limits):
    with Site("slurmctld") as site:
        site.start_munge()
        yield site.start_cluster("test", settings, **limits)


@contextmanager
def two_clusters():
    with Site("slurmdbd", "mariadbd") as site:
        site.start_munge()
        settings = site.start_database()
        yield site.start_cluster("home", settings), site.start_cluster("other", settings, max_array_size=2)
