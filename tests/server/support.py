"""Servers in this process, and programs that must reach no other host."""

import contextlib
import shutil
import subprocess
import threading

import uvicorn

from specdec.server import run

ISOLATED = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
ISOLATED += ["sh", "-c", 'ip link set lo up && "$@"', "sh"]
"""Runs a command in a network that has only the loopback. Whatever it leaves behind ends with it."""


def can_isolate():
    return (
        shutil.which("unshare") and subprocess.run([*ISOLATED, "true"], capture_output=True).returncode == 0
    )


def assert_isolated():
    with open("/proc/net/route") as routes:
        assert not routes.read().splitlines()[1:], "This network has a way out. Run this file through pytest."


@contextlib.contextmanager
def in_a_thread(app):
    """Yields the server's address."""
    server = uvicorn.Server(uvicorn.Config(app, ws="none", loop="asyncio", log_config=None))
    with run.bind("127.0.0.1", 0) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield run.url_of(listener)
        finally:
            server.should_exit = True
            thread.join()
