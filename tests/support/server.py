"""Running a server for a test."""

import os
import signal
import socket
import subprocess
import time
from contextlib import contextmanager, suppress


@contextmanager
def serving(command, seconds=240, **settings):
    """Yields the address."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    settings["env"] = {**settings.get("env", os.environ), "OMP_NUM_THREADS": "1"}
    with subprocess.Popen([*command, "--port", str(port)], start_new_session=True, **settings) as server:
        try:
            deadline = time.monotonic() + seconds
            while not _is_open(port):
                assert server.poll() is None and time.monotonic() < deadline, "the server did not start"
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)  # with any workers


def _is_open(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
