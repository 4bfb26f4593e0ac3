"""Running the demo's server for a test."""

import os
import socket
import subprocess
import time
from contextlib import contextmanager


@contextmanager
def serving(command, **settings):
    """Yields the address."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    settings["env"] = {**settings.get("env", os.environ), "OMP_NUM_THREADS": "1"}
    with subprocess.Popen([*command, "--port", str(port)], **settings) as server:
        try:
            deadline = time.monotonic() + 240
            while not _is_open(port):
                assert server.poll() is None and time.monotonic() < deadline, "the server did not start"
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.kill()


def _is_open(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
