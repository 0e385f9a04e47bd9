"""Fetching files with the Hub's real client. This needs no `transformers`, so it runs on the lowest versions too."""

import json
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer

import huggingface_hub
import pytest

from curator.config import ProbeConfig
from curator.models.pretrained import fetch_file


class _MissingFileHandler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_response(404)
        self.send_header("X-Error-Code", "EntryNotFound")
        self.end_headers()


def set_download_options(monkeypatch, **options):
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", partial(huggingface_hub.hf_hub_download, **options))


def test_the_default_encoders_config_is_fetched():
    assert json.loads(fetch_file(ProbeConfig().encoder, "config.json").read_text())["model_type"] == "whisper"


def test_a_file_that_the_repository_lacks_is_none(monkeypatch, tmp_path):
    with HTTPServer(("127.0.0.1", 0), _MissingFileHandler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        set_download_options(monkeypatch, cache_dir=tmp_path, endpoint=f"http://127.0.0.1:{server.server_port}")
        assert fetch_file("owner/model", "absent.json") is None
        server.shutdown()


def test_an_uncached_file_is_an_error_when_offline(monkeypatch, tmp_path):
    set_download_options(monkeypatch, cache_dir=tmp_path, local_files_only=True)
    with pytest.raises(FileNotFoundError):
        fetch_file("owner/model", "config.json")
