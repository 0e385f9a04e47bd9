"""Remote stores: moto's S3 server and Python's HTTP server, both on loopback."""

import logging
import os
import socket
import threading
import uuid
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import boto3
import fsspec
import numpy as np
import pandas as pd
import pytest
from moto.server import ThreadedMotoServer
from s3fs import S3FileSystem

from curator import CuratorError, read_audio
from curator.audio import remote
from kit.sounds import load_speech, write_clips

NAMES = ["a.wav", "b.wav"]


@pytest.fixture(scope="module")
def s3_endpoint():
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield "http://{}:{}".format(*server.get_host_and_port())
    server.stop()


@pytest.fixture
def use_endpoint(monkeypatch):
    """Return a function that points every S3 client at an endpoint, with dummy credentials."""
    variables = {"ACCESS_KEY_ID": "test", "SECRET_ACCESS_KEY": "test", "DEFAULT_REGION": "us-east-1"}
    for name, value in (variables | {"EC2_METADATA_DISABLED": "true", "MAX_ATTEMPTS": "1"}).items():
        monkeypatch.setenv(f"AWS_{name}", value)
    monkeypatch.setattr(S3FileSystem, "retries", 1)

    def set_endpoint(url):
        monkeypatch.setenv("AWS_ENDPOINT_URL", url)
        monkeypatch.setitem(fsspec.config.conf, "s3", {"endpoint_url": url})

    return set_endpoint


@pytest.fixture
def bucket(s3_endpoint, use_endpoint, tmp_path):
    use_endpoint(s3_endpoint)
    bucket = boto3.resource("s3", endpoint_url=s3_endpoint).create_bucket(Bucket=uuid.uuid4().hex)
    for path in write_clips(tmp_path / "in", NAMES):
        bucket.put_object(Key=f"calls/{path.name}", Body=path.read_bytes())
    return bucket


@pytest.fixture
def opened_urls(monkeypatch):
    urls, open_url = [], remote.open_url
    monkeypatch.setattr(remote, "open_url", lambda url: urls.append(url) or open_url(url))
    return urls


@contextmanager
def serve_directory(directory, *, denied=(), omitted_header=None):
    class Handler(SimpleHTTPRequestHandler):
        def send_head(self):
            return self.send_error(403) if self.path.endswith(denied) else super().send_head()

        def send_header(self, name, value):
            if name != omitted_header:
                super().send_header(name, value)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=directory)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def test_unchanged_objects_are_downloaded_only_to_be_decoded(workspace_with_model, bucket, opened_urls):
    workspace, url = workspace_with_model.using(compute={"workers": 1}), f"s3://{bucket.name}/calls"
    assert workspace.add(url).added == 2
    assert len(workspace.score().table) == 2
    assert len(opened_urls) == 4
    assert (workspace.add(url).already_present, len(workspace.score().table), len(opened_urls)) == (2, 2, 4)


def test_new_and_replaced_objects_are_seen_by_the_same_process(empty_workspace, bucket, tmp_path):
    url = f"s3://{bucket.name}/calls"
    empty_workspace.add(url)
    for path in write_clips(tmp_path / "later", ["b.wav", "c.wav"], first=5):
        bucket.put_object(Key=f"calls/{path.name}", Body=path.read_bytes())
    result = empty_workspace.add(url)
    assert (result.already_present, result.changed_audio, result.added) == (1, 1, 1)


def test_a_large_object_is_read_by_range_requests(bucket, tmp_path, monkeypatch):
    monkeypatch.setattr(remote, "_MAX_DOWNLOAD_BYTES", 1000)
    span = read_audio(f"s3://{bucket.name}/calls/a.wav", None, 1.2, 1.7)
    np.testing.assert_array_equal(span, read_audio(tmp_path / "in" / "a.wav", None, 1.2, 1.7))


def test_a_denied_object_is_not_reported_as_missing(empty_workspace, bucket):
    statement = f'"Principal": "*", "Action": "s3:GetObject", "Resource": "arn:aws:s3:::{bucket.name}/calls/b.wav"'
    bucket.Policy().put(Policy=f'{{"Version": "2012-10-17", "Statement": [{{"Effect": "Deny", {statement}}}]}}')
    result = empty_workspace.add(pd.DataFrame({"path": [*NAMES, "c.wav"]}), audio_root=f"s3://{bucket.name}/calls")
    assert (result.added, [file.reason for file in result.set_aside]) == (1, ["access denied", "missing"])


@pytest.mark.parametrize("omitted_header", [None, "Last-Modified"])
def test_changed_audio_is_detected_over_http(empty_workspace, tmp_path, omitted_header):
    path, _ = write_clips(tmp_path / "in", NAMES)
    with serve_directory(tmp_path, omitted_header=omitted_header) as url:
        assert empty_workspace.add(f"{url}/in").added == 2
        write_clips(tmp_path / "in", ["a.wav"], first=5)  # the size stays the same
        os.utime(path, (0, 1000))
        np.testing.assert_allclose(read_audio(f"{url}/in/a.wav"), load_speech(5), atol=1e-4)
        result = empty_workspace.add(f"{url}/in")
    assert (result.changed_audio, result.already_present) == (1, 1)


def test_http_statuses_name_their_cause(empty_workspace, tmp_path):
    write_clips(tmp_path / "in", NAMES)
    with serve_directory(tmp_path, denied=("b.wav", "/in")) as url:
        result = empty_workspace.add(pd.DataFrame({"path": [*NAMES, "c.wav"]}), audio_root=f"{url}/in")
        with pytest.raises(CuratorError, match=r"Cannot list .*access denied"):
            empty_workspace.add(f"{url}/in")
    assert (result.added, [file.reason for file in result.set_aside]) == (1, ["access denied", "missing"])


@pytest.mark.parametrize("scheme", ["s3", "http"])
def test_an_unreachable_endpoint_stops_the_command_with_a_message(empty_workspace, use_endpoint, scheme):
    with socket.socket() as reserved:  # bound but not listening, so connections are refused
        reserved.bind(("127.0.0.1", 0))
        use_endpoint(endpoint := f"http://127.0.0.1:{reserved.getsockname()[1]}")
        url = "s3://bucket/calls" if scheme == "s3" else f"{endpoint}/calls"
        for source, audio_root in ((url, None), (pd.DataFrame({"path": NAMES}), url)):
            with pytest.raises(CuratorError, match="Cannot reach"):
                empty_workspace.add(source, audio_root=audio_root)
    assert empty_workspace.sets() == []
