"""A real MLflow server, behind a proxy that can refuse requests as a real one would."""

import contextlib
import http.client
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextlib.contextmanager
def serving(args, port, folder=Path()):
    """Runs a Python module's command in `folder` from when it listens on `port`, and then kills it."""
    environment = os.environ | {
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",  # It starts sooner with no job runners.
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    }
    with open(folder / "server.log", "w") as log:
        options = {"stdout": log, "stderr": log, "start_new_session": True}
        server = subprocess.Popen([sys.executable, "-m", *args], cwd=folder, env=environment, **options)
    try:
        while True:
            assert server.poll() is None, (folder / "server.log").read_text()
            with contextlib.suppress(ConnectionRefusedError), socket.create_connection(("127.0.0.1", port)):
                break
            time.sleep(0.2)
        yield port
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def mlflow_server(folder, store=None, port=None):
    """Serves `store`, or `mlflow.db` in `folder`, with the artifacts there. Gives its port, and is killed."""
    port = port or free_port()
    line = ["mlflow", "server", "--host", "127.0.0.1", "--port", str(port), "--workers", "1"]
    return serving([*line, "--backend-store-uri", store or f"sqlite:///{folder / 'mlflow.db'}"], port, folder)


class Proxy(ThreadingHTTPServer):
    """`rule(path, body)` gives a status to answer with, `HANG_UP`, or None to pass the request on."""

    HANG_UP = -1

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.target, self.rule, self.refused = port, lambda path, body: None, []
        self.uri = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def close(self):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def relay(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if status := self.server.rule(self.path, body):
            self.server.refused.append(self.path)
            if status != Proxy.HANG_UP:
                self.answer(status, {"Retry-After": "1"} if status == 429 else {}, b"<h1>Refused</h1>")
            return
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.server.target)) as server:
            headers = {name: value for name, value in self.headers.items() if name != "Host"}
            server.request(self.command, self.path, body, headers)
            reply = server.getresponse()
            self.answer(reply.status, {"Content-Type": reply.getheader("Content-Type", "")}, reply.read())

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = relay

    def answer(self, status, headers, body):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *args):
        pass
