"""Real farms on loopback, and a proxy that makes the way to one unreliable."""

import http.client
import os
import re
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

ROOT = Path(__file__).resolve().parents[3]
EXAMPLES = ROOT / "examples"
PROGRAM = Path(os.environ.get("ROLLFARM_TEST_BIN") or ROOT / "bin").resolve() / "rollfarm"
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
HOME = os.environ.get("ROLLFARM_TEST_HOME") or str(CACHE / "rollfarm-test")
TOKEN = "a-token-for-these-tests"

ADD = {"id": "add", "score": {"type": "function", "entry_point": "add", "tests": "assert add(2, 3) == 5"}}
RIGHT, WRONG = "def add(a, b): return a + b", "def add(a, b): return a - b"
ANSWER = {
    "id": "answer",
    "prompt": "Write 42 to answer.txt.",
    "score": {"type": "script", "run": "cmp answer.txt expected.txt", "files": {"expected.txt": "42\n"}},
}


def until(condition, seconds=120):
    end = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < end, "waited in vain"
        time.sleep(0.05)
    return value


class Farm:
    """A `rollfarm serve` that needs a token."""

    def __init__(self, folder, *flags, runtime="namespace"):
        assert PROGRAM.exists(), f"{PROGRAM} is not built; run `make build`"
        self.folder, self.flags, self.url = folder, ["--runtime", runtime, *flags], "http://127.0.0.1:0"
        self.start()

    def start(self):
        log = self.folder / "serve.log"
        argv = [PROGRAM, "serve", "--listen", self.url.partition("//")[2], "--state", self.folder / "state"]
        with log.open("wb") as output:
            self.process = subprocess.Popen(
                [*argv, "--drain", "0", *self.flags],
                env={**os.environ, "ROLLFARM_HOME": HOME, "ROLLFARM_ADMIN_TOKEN": TOKEN},
                stdout=output,
                stderr=output,
            )

        def listening():
            assert self.process.poll() is None, log.read_text()
            return re.search(r"listening url=(\S+)", log.read_text())

        try:
            self.url = until(listening)[1]
        except BaseException:
            self.kill()
            raise

    def kill(self):
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.send_signal(signal.SIGTERM)
        try:
            self.process.wait(60)
        finally:
            self.kill()

    @property
    def env(self):
        return {"ROLLFARM_URL": self.url, "ROLLFARM_TOKEN": TOKEN}


def run(*argv, **options):
    """Runs a program that must succeed, and returns what it printed."""
    done = subprocess.run(argv, capture_output=True, text=True, timeout=800, check=False, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def run_example(name, *args, **options):
    path = str(ROOT / "clients/python/src")
    return run(sys.executable, EXAMPLES / name, *args, env={**os.environ, "PYTHONPATH": path}, **options)


@contextmanager
def serving(handler):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


class Proxy:
    """Each of `faults` spoils one request: a (status, headers) answers in the farm's place, a function cuts its answer."""

    def __init__(self, farm):
        self.faults, self.requests = [], []
        proxy = self

        class Handler(BaseHTTPRequestHandler):
            def do(self):
                body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                proxy.requests.append((time.monotonic(), self.path, body))
                fault = proxy.faults.pop(0) if proxy.faults else None
                if isinstance(fault, tuple):
                    return self.answer(*fault, b"", b"")
                upstream = http.client.HTTPConnection(farm.url.partition("//")[2])
                upstream.request(self.command, self.path, body, dict(self.headers))
                reply = upstream.getresponse()
                whole = reply.read()
                upstream.close()
                self.answer(reply.status, {}, whole, fault(whole) if fault else whole)

            def answer(self, status, headers, whole, sent):
                self.send_response(status)
                for name, value in {**headers, "Content-Length": str(len(whole))}.items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(sent)

            do_GET = do_POST = do_PUT = do_DELETE = do

            def log_message(self, *_):
                pass

        self.handler = Handler


def half(answer):
    return answer[: len(answer) // 2]
