"""Running a command in a child process with a fault injected at its nth step.

A step is any external side effect: a file opened for writing or renamed, an SQL statement, a commit,
and the moments before and after an HTTP request.
"""

import io
import itertools
import multiprocessing
import os
import resource
import signal
import sys

import httpx
from sqlalchemy import Engine, event

from curator.cli import main

_context = multiprocessing.get_context("forkserver")
_PRELOADED = (
    "cli",
    "loops.watch",
    "datasets.registration",
    "annotation.projects",
    "annotation.local_server",
    "annotation.push",
    "annotation.client",
    "models.networks.lcnn_optimized",
    "report.status",
    "workspace",
)
# Each child would otherwise import these again.
_context.set_forkserver_preload(["bs4", "onnx", "scipy.linalg", *(f"curator.{name}" for name in _PRELOADED)])

FAULTS = {
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "ctrl-c": lambda: os.kill(os.getpid(), signal.SIGINT),
    "full disk": lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0)),  # no file can be written from here on
}


def _run_child(arguments, environment, fault, fault_step, pipe):
    steps = itertools.count()

    def count_step(*_):
        if next(steps) == fault_step:
            FAULTS[fault]()

    def send_request(client, *args, original_send=httpx.Client.send, **options):
        count_step()
        response = original_send(client, *args, **options)
        count_step()
        return response

    def on_audit_event(name, details):
        if name == "os.rename" or (name == "open" and details[2] & (os.O_WRONLY | os.O_RDWR)):
            count_step()

    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.dont_write_bytecode = True
    sys.addaudithook(on_audit_event)
    event.listen(Engine, "commit", count_step)
    event.listen(
        Engine, "after_cursor_execute", lambda _, __, sql, *args: sql.startswith(("INS", "UPD", "DEL")) and count_step()
    )
    httpx.Client.send = send_request
    os.environ.update(environment)
    sys.argv, sys.stdout, sys.stderr = ["curator", *arguments], io.StringIO(), io.StringIO()
    try:
        main()
    except BaseException as error:
        pipe.send((next(steps), error.code if isinstance(error, SystemExit) else error))


class CommandProcess:
    """A CLI command in a child process, started on construction."""

    def __init__(self, workspace, arguments, fault=None, fault_step=None):
        self._pipe, child_pipe = _context.Pipe(duplex=False)
        argv = list(map(str, ["-C", workspace.root, *arguments]))
        self._process = _context.Process(
            target=_run_child, args=(argv, dict(os.environ), fault, fault_step, child_pipe)
        )
        self._process.start()
        child_pipe.close()

    def wait_for_exit(self):
        """Return the step count and the exit code, message or uncaught exception; (None, -9) if killed."""
        try:
            return self._pipe.recv()
        except EOFError:
            self._process.join()
            return None, self._process.exitcode
        finally:
            self._process.join()
