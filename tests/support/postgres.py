"""A real PostgreSQL of the test's own, on loopback, with a password. Root runs it as `nobody`."""

import glob
import os
import pwd
import secrets
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import psycopg
from servers import free_port, wait_until


def find_program(name):
    """Debian keeps the server's programs off PATH."""
    installed = sorted(glob.glob(f"/usr/lib/postgresql/*/bin/{name}"), key=lambda path: float(path.split("/")[4]))
    found = shutil.which(name) or (installed[-1] if installed else None)
    assert found, f"{name} is not installed: `make test` installs PostgreSQL"
    return found


def quick_folder():
    """In memory if there is room: making and deleting a server's thousands of files takes seconds on a disk."""
    roomy = os.access("/dev/shm", os.W_OK) and shutil.disk_usage("/dev/shm").free > 1 << 30
    return "/dev/shm" if roomy else tempfile.gettempdir()


class PostgresServer:
    """FlowState's role is no superuser, and owns its database."""

    def __init__(self, parent=None, standby_of=None):
        self._parent, self._primary = parent or quick_folder(), standby_of
        self.port, self.password = free_port(), standby_of.password if standby_of else f"pw{secrets.token_hex(8)}"
        self.url = self.url_of("fleet")
        self._admin = f"postgresql://admin:{self.password}@127.0.0.1:{self.port}/postgres"
        self._settings = {"listen_addresses": "127.0.0.1", "unix_socket_directories": "", "port": self.port}
        self._process = None
        self._user = {}
        if os.geteuid() == 0:
            nobody = pwd.getpwnam("nobody")
            self._user = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}

    @property
    def pid(self):
        return self._process.pid

    def url_of(self, database):
        return f"postgresql://flowstate:{self.password}@127.0.0.1:{self.port}/{database}"

    def __enter__(self):
        # Not under pytest's folder, which is closed to other users.
        self.folder = Path(tempfile.mkdtemp(prefix="flowstate-postgres-", dir=self._parent))
        try:
            password = self.folder / "password"
            password.write_text(self.password)
            for path in (self.folder, password) if self._user else ():
                os.chown(path, self._user["user"], self._user["group"])
            options = ["-U", "admin", "--pwfile", password, "-A", "scram-sha-256", "-E", "UTF8", "--locale=C", "-N"]
            command = [find_program("initdb"), "-D", self.folder / "data", *options]
            if self._primary:
                options = ["-d", self._primary._admin, "-R", "-N", "-c", "fast"]
                command = [find_program("pg_basebackup"), "-D", self.folder / "data", *options]
            done = subprocess.run(command, cwd=self.folder, capture_output=True, text=True, **self._user)
            assert done.returncode == 0, done.stderr
            self.start()
            if not self._primary:
                self.administer(f"CREATE ROLE flowstate LOGIN PASSWORD '{self.password}'")
                self.administer("CREATE DATABASE fleet OWNER flowstate")
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.crash()
        shutil.rmtree(self.folder)

    def administer(self, sql):
        with psycopg.connect(self._admin, autocommit=True) as connection:
            cursor = connection.execute(sql)
            return cursor.fetchall() if cursor.description else None

    def configure(self, name, value):
        self.administer(f"ALTER SYSTEM SET {name} = '{value}'")
        self.administer("SELECT pg_reload_conf()")
        wait_until(lambda: self.administer(f"SHOW {name}") == [(value,)], 20, f"PostgreSQL to take {name}")

    def start(self):
        options = [f"--{name}={value}" for name, value in self._settings.items()]
        with (self.folder / "log").open("a") as log:
            command = [find_program("postgres"), "-D", self.folder / "data", *options]
            self._process = subprocess.Popen(command, cwd=self.folder, stdout=log, stderr=log, **self._user)
        wait_until(self._answers, 120, "PostgreSQL to start")

    def _answers(self):
        assert self._process.poll() is None, (self.folder / "log").read_text()
        try:
            return self.administer("SELECT 1")
        except psycopg.OperationalError:
            return False

    def crash(self):
        """An immediate stop, with no checkpoint: the next start recovers from the write-ahead log."""
        if self._process is not None and self._process.poll() is None:
            self._process.send_signal(signal.SIGQUIT)
            self._process.wait()

    def restart(self):
        self.crash()
        self.start()
