"""Starts StarDB or PostgreSQL with PostGIS on loopback, each on a scratch directory."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import psycopg
from psycopg.rows import TupleRow

POSTGIS_HELP = "PostGIS is missing. On Debian: apt-get install postgresql-15-postgis-3"


@dataclass
class Server:
    command: Sequence[str]
    port: int
    directory: Path
    user: str | None = None
    process: subprocess.Popen[bytes] | None = None
    # A command that replaces itself with the server, such as `env`.
    launcher: Sequence[str] = ()

    def connect(self) -> psycopg.Connection[TupleRow]:
        where = f"host=127.0.0.1 port={self.port} user=star dbname=postgres"
        return psycopg.connect(where, autocommit=True, prepare_threshold=None)

    def load(self, file: Path, *flags: str) -> subprocess.CompletedProcess[str]:
        """Runs `stardb load` against a StarDB server."""
        where = ["--host", "127.0.0.1", "--port", str(self.port), "--user", "star"]
        return subprocess.run([self.command[0], "load", str(file), *flags, *where], text=True, capture_output=True)

    def start(self) -> None:
        command = [*self.launcher, *self.command]
        self.process = subprocess.Popen(command, user=self.user, cwd=self.directory, stderr=subprocess.DEVNULL)
        deadline = time.monotonic() + 300
        while True:
            try:
                return self.connect().close()
            except psycopg.OperationalError:
                if self.process.poll() is not None or time.monotonic() > deadline:
                    raise
                time.sleep(0.01)

    def stop(self, how: signal.Signals = signal.SIGINT) -> None:
        if self.process:
            self.process.send_signal(how)
            self.process.wait()


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


@contextlib.contextmanager
def running(server: Server) -> Iterator[Server]:
    try:
        server.start()
        yield server
    finally:
        server.stop()


@contextlib.contextmanager
def stardb(binary: Path, *flags: str, launcher: Sequence[str] = ()) -> Iterator[Server]:
    with tempfile.TemporaryDirectory() as directory:
        port = free_port()
        command = [str(binary.resolve()), "serve", "--data-dir", directory, "--listen", f"127.0.0.1:{port}", *flags]
        with running(Server(command, port, Path(directory), launcher=launcher)) as server:
            yield server


@contextlib.contextmanager
def cluster(binary: Path, size: int, *common: str) -> Iterator[list[Server]]:
    with contextlib.ExitStack() as stack:
        peers = [f"127.0.0.1:{free_port()}" for _ in range(size)]
        flags = [["--peer", peer, *(["--join", peers[0]] if peer != peers[0] else [])] for peer in peers]
        yield [stack.enter_context(stardb(binary, *common, *own)) for own in flags]


@contextlib.contextmanager
def nodes(binary: Path, size: int, *flags: str) -> Iterator[list[Server]]:
    """A node on its own, or a cluster."""
    with contextlib.ExitStack() as stack:
        if size == 1:
            yield [stack.enter_context(stardb(binary, *flags))]
        else:
            yield stack.enter_context(cluster(binary, size, *flags))


def postgres_programs() -> Path:
    """The folder of the newest PostgreSQL that has PostGIS, as Debian lays them out."""
    for control in sorted(Path("/usr/share/postgresql").glob("*/extension/postgis.control"), reverse=True):
        return Path("/usr/lib/postgresql") / control.parts[-3] / "bin"
    raise SystemExit(POSTGIS_HELP)


@contextlib.contextmanager
def postgis(*settings: str) -> Iterator[Server]:
    programs = postgres_programs()
    # PostgreSQL refuses to run as root.
    user = "postgres" if os.geteuid() == 0 else None
    with tempfile.TemporaryDirectory() as directory:
        if user:
            shutil.chown(directory, user)
        initdb = [str(programs / "initdb"), "-D", directory, "-U", "star", "-A", "trust", "-E", "UTF8", "--no-sync"]
        locale = ["--lc-collate=C", "--lc-ctype=C.UTF-8"]
        subprocess.run(initdb + locale, user=user, cwd=directory, check=True, stdout=subprocess.DEVNULL)
        port = free_port()
        settings = ("listen_addresses=127.0.0.1", "unix_socket_directories=", "jit=off", "TimeZone=UTC", *settings)
        command = [str(programs / "postgres"), "-D", directory, "-p", str(port), *(f"--{each}" for each in settings)]
        with running(Server(command, port, Path(directory), user)) as server:
            with server.connect() as connection:
                connection.execute("CREATE EXTENSION postgis")
            yield server
