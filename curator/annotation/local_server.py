"""A local Label Studio server: installed once per user, run per workspace, and bound to loopback only."""

import json
import os
import re
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

import psutil
from filelock import FileLock
from platformdirs import user_cache_path

from curator.config import StudioConfig
from curator.errors import CuratorError
from curator.files import write_file
from curator.progress import log_info

VERSION = "1.23.2"
_MAX_PYTHON_VERSION = (3, 13)  # the server's django-environ imports pkgutil.find_loader, which 3.14 removed
_INSTALLED_MARKER = "installed"
_SCRIPTS_DIRECTORY = "Scripts" if os.name == "nt" else "bin"
_DATABASE_NAME = "label_studio.sqlite3"
_LOOPBACK = "127.0.0.1"
_START_TIMEOUT_SECONDS = 600  # a heuristic, with room for the migrations of an upgrade
_STOP_TIMEOUT_SECONDS = 15  # delay between terminating and killing the process; a heuristic
# The server reads unprefixed variables such as DEBUG, HOST and PORT, so it inherits only these.
_INHERITED_VARIABLES = ("PATH", "HOME", "LANG", "LC_ALL", "TMPDIR", "TEMP", "SYSTEMROOT", "USERPROFILE")
_SERVER_VARIABLES = {
    "COLLECT_ANALYTICS": "false",
    "SENTRY_DSN": "",
    "FRONTEND_SENTRY_DSN": "",
    "LATEST_VERSION_CHECK": "false",
    "FEATURE_FLAGS_OFFLINE": "true",
    "DISABLE_SIGNUP_WITHOUT_LINK": "true",
    "LOCAL_FILES_SERVING_ENABLED": "false",
    "CORS_ALLOW_ALL_ORIGINS": "false",
    # No setting disables the internet requests of the server's "tips" view. An invalid proxy blocks them.
    "HTTPS_PROXY": "disabled://disabled",
    # Seconds. By default, a task that was opened and abandoned in the shared queue stays locked for a day.
    "TASK_LOCK_TTL": "900",
    "PYTHONPATH": str(Path(__file__).with_name("extension")),
    "DJANGO_SETTINGS_MODULE": "curator_settings",
}


@dataclass(frozen=True)
class Credentials:
    email: str
    password: str = field(repr=False)
    token: str = field(repr=False)


def _is_installed(venv: Path) -> bool:
    """Return whether the installation completed, and its interpreter exists and has a supported version."""
    has_interpreter = any(path.exists() for path in (venv / _SCRIPTS_DIRECTORY).glob("python*"))
    if not (has_interpreter and (venv / _INSTALLED_MARKER).exists()):
        return False
    version = re.search(r"version_info = (\d+)\.(\d+)", (venv / "pyvenv.cfg").read_text())
    return version is not None and (int(version[1]), int(version[2])) <= _MAX_PYTHON_VERSION


def _run_uv(*arguments: str, error_message: str) -> None:
    result = subprocess.run([sys.executable, "-m", "uv", "--quiet", *arguments], capture_output=True, text=True)
    if result.returncode:
        raise CuratorError(f"{error_message}\n{result.stderr.strip()[-1000:]}")


def _install_server() -> Path:
    """Return the server's executable. It has its own virtual environment, because its pins conflict with ours."""
    venv = user_cache_path("curator", ensure_exists=True) / f"label-studio-{VERSION}"
    with FileLock(f"{venv}.lock"):
        if not _is_installed(venv):
            log_info(f"Installing Label Studio {VERSION} (about 750 MB, once) in {venv}")
            major, minor = _MAX_PYTHON_VERSION
            is_supported = sys.version_info[:2] <= _MAX_PYTHON_VERSION
            python = os.path.realpath(sys.executable) if is_supported else f">=3.10,<{major}.{minor + 1}"
            _run_uv(
                *("venv", "--clear", "--no-project", "--python", python, str(venv)),
                error_message=f"Label Studio needs Python 3.10 to {major}.{minor}; none could be found or downloaded. "
                "Install one, put it on PATH and run `curator studio up` again; curator can keep its own Python.",
            )
            package = f"label-studio=={VERSION}"
            _run_uv("pip", "install", "--python", str(venv), package, error_message=f"Could not install {package}:")
            (venv / _INSTALLED_MARKER).touch()
    return venv / _SCRIPTS_DIRECTORY / "label-studio"


def _build_base_environment(data_directory: Path) -> dict[str, str]:
    inherited = {name: os.environ[name] for name in _INHERITED_VARIABLES if name in os.environ}
    return inherited | _SERVER_VARIABLES | {"LABEL_STUDIO_BASE_DATA_DIR": str(data_directory)}


def _read_empty_database(executable: Path) -> bytes:
    """Return a migrated database, cached with the installation. It has no account, and the secret key is not in it."""
    venv = executable.parents[1]
    with FileLock(f"{venv}.lock"), tempfile.TemporaryDirectory() as directory:
        if not (venv / _DATABASE_NAME).exists():
            log_info("Creating Label Studio's database. This takes a minute or two, once.")
            environment = _build_base_environment(Path(directory))
            # Every command of the server applies the migrations first.
            result = subprocess.run([executable, "version"], cwd=directory, env=environment, capture_output=True)
            if result.returncode:
                raise CuratorError(f"Label Studio's migrations failed:\n{result.stderr.decode()[-1000:]}")
            write_file(venv / _DATABASE_NAME, (Path(directory) / _DATABASE_NAME).read_bytes())
        return (venv / _DATABASE_NAME).read_bytes()


def _find_free_port(*preferred_ports: int) -> int:
    for port in (*preferred_ports, 0):
        with socket.socket() as test_socket, suppress(OSError):
            test_socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, os.name != "nt")
            test_socket.bind((_LOOPBACK, port))
            return int(test_socket.getsockname()[1])
    raise CuratorError(f"No TCP port is free on {_LOOPBACK}.")


class LocalServer:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.credentials_file = directory / "credentials.json"
        self._state_file, self._log_file = directory / "server.json", directory / "server.log"

    def read_credentials(self) -> Credentials:
        return Credentials(**json.loads(self.credentials_file.read_text()))

    def _read_state(self) -> dict[str, int]:
        return json.loads(self._state_file.read_text()) if self._state_file.exists() else {}

    def _find_process(self) -> psutil.Process | None:
        """Return the server process. It must belong to this directory: PIDs are reused, and workspaces are copied."""
        with suppress(psutil.Error, OSError, KeyError):
            process = psutil.Process(self._read_state()["pid"])
            # The working directory follows a moved workspace, but Label Studio's threads can change it permanently.
            is_own = process.environ().get("LABEL_STUDIO_BASE_DATA_DIR") == str(self.directory / "data")
            if (is_own or os.path.samefile(process.cwd(), self.directory)) and "--internal-host" in process.cmdline():
                return process
        return None

    def get_url(self) -> str | None:
        """Return the URL that the process listens on, if any. Another program may be using the stored port."""
        if process := self._find_process():
            with suppress(psutil.Error):
                ports = [sock.laddr.port for sock in process.net_connections() if sock.status == psutil.CONN_LISTEN]
                return f"http://{_LOOPBACK}:{ports[0]}" if ports else None
        return None

    def start(self, settings: StudioConfig) -> str:
        """Start the server unless it is running, and return its URL."""
        child = None if self._find_process() else self._launch_process(settings)
        deadline = time.monotonic() + _START_TIMEOUT_SECONDS
        while not (url := self.get_url()):
            # Under load, a new process briefly has an empty command line, so poll its handle.
            is_alive = child.poll() is None if child else self._find_process()
            if not is_alive or time.monotonic() > deadline:
                self.stop()
                raise CuratorError(f"Label Studio did not start. Its log is {self._log_file}.")
            time.sleep(0.2)
        return url

    def _launch_process(self, settings: StudioConfig) -> subprocess.Popen[bytes]:
        executable = _install_server()
        self.directory.mkdir(mode=0o700, exist_ok=True)
        if not (database := self.directory / "data" / _DATABASE_NAME).exists():
            write_file(database, _read_empty_database(executable))
        if not self.credentials_file.exists():
            write_file(self.directory / ".gitignore", "*\n")
            credentials = Credentials("admin@example.org", secrets.token_hex(12), secrets.token_hex(20))
            write_file(self.credentials_file, json.dumps(asdict(credentials), indent=2) + "\n", private=True)
        log_info("Starting Label Studio.")
        port = _find_free_port(settings.port, self._read_state().get("port", 0))
        arguments = f"start --no-browser --internal-host {_LOOPBACK} --port {port} --enable-legacy-api-token"
        with self._log_file.open("w") as log_file:
            process = subprocess.Popen(
                [executable, *arguments.split()],
                cwd=self.directory,
                env=self._build_environment(settings.public_url),
                stdin=subprocess.DEVNULL,
                stdout=log_file,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        write_file(self._state_file, json.dumps({"pid": process.pid, "port": port}))
        return process

    def _build_environment(self, public_url: str) -> dict[str, str]:
        credentials, url = self.read_credentials(), urlsplit(public_url)
        environment = _build_base_environment(self.directory / "data")
        if public_url:
            environment |= {"LABEL_STUDIO_HOST": public_url, "CSRF_TRUSTED_ORIGINS": f"{url.scheme}://{url.netloc}"}
        return environment | {
            "LABEL_STUDIO_USERNAME": credentials.email,
            "LABEL_STUDIO_PASSWORD": credentials.password,
            "LABEL_STUDIO_USER_TOKEN": credentials.token,
            "ALLOWED_HOSTS": ",".join(filter(None, [_LOOPBACK, "localhost", url.hostname])),
        }

    def stop(self) -> bool:
        """Stop the server, and return whether it was running."""
        if process := self._find_process():
            with suppress(psutil.NoSuchProcess):
                process.terminate()
                deadline, port = time.monotonic() + _STOP_TIMEOUT_SECONDS, self._read_state()["port"]
                # Wait until its threads release the port; otherwise a restart would bind a different one.
                while (self._find_process() or _find_free_port(port) != port) and time.monotonic() < deadline:
                    time.sleep(0.1)
                if self._find_process():
                    process.kill()
        return process is not None
