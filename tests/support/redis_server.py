"""A real Redis on loopback, which keeps nothing across a restart."""

import shutil
import subprocess
import tempfile

import redis
from servers import accepts, free_port, wait_until


class RedisServer:
    def __init__(self, password=None):
        self.port, self._password = free_port(), password
        self.url = f"redis://127.0.0.1:{self.port}"
        self.client = redis.Redis("127.0.0.1", self.port, password=password, protocol=2, decode_responses=True)

    def start(self):
        assert shutil.which("redis-server"), "redis-server is not on PATH: `make test` installs it"
        self._folder = tempfile.TemporaryDirectory()
        options = ["--bind", "127.0.0.1", "--port", str(self.port), "--save", "", "--requirepass", self._password or ""]
        self._process = subprocess.Popen(["redis-server", *options], stdout=subprocess.DEVNULL, cwd=self._folder.name)
        wait_until(lambda: accepts(self.port), what="redis-server to listen")
        return self

    def kill(self):
        self.client.connection_pool.disconnect()
        self._process.kill()
        self._process.wait()
        self._folder.cleanup()

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.kill()
