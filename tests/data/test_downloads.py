"""Tests of `downloads.fetch`, against an HTTP server on the loopback interface."""

import hashlib
import http.server
import io
import re
import tarfile
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest

from seq2seq_jax import UserError
from seq2seq_jax.data import downloads

CONTENT = b"hello\n"
MEMBERS = {name: name.encode() * 3 for name in "abc"}


def build_archive(members):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w:gz") as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(f"repository-1234/recordings/{name}")
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return file.getvalue()


def build_registry(base_url):
    sha256 = hashlib.sha256(CONTENT).hexdigest()
    file_names = ("good", "other", "broken", "absent")
    lines = [f"set/{name} {sha256} {base_url}/{name}" for name in file_names]
    lines.append(f"many/ {base_url}/many.tar.gz")
    for name, content in MEMBERS.items():
        lines.append(f"many/{name} {hashlib.sha256(content).hexdigest()}")
    lines.append(f"many/deep/d {sha256}")
    return "\n".join(lines)


class RequestHandler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requested_paths.append(self.path)
        body = self.server.files.get(self.path, b"")
        if len(self.server.requested_paths) <= self.server.rate_limited_count:
            self.send_response(429)
        else:
            self.send_response(200 if body else 404)
        self.send_header("Content-Length", len(CONTENT if self.path == "/broken" else body))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    with http.server.HTTPServer(("127.0.0.1", 0), RequestHandler) as http_server:
        http_server.requested_paths = []
        http_server.rate_limited_count = 0
        http_server.files = {
            "/good": CONTENT,
            "/other": b"jello\n",
            "/broken": CONTENT[:3],
            "/many.tar.gz": build_archive(MEMBERS | {"unlisted": b"x", "../../../up": b"x"}),
        }
        threading.Thread(target=http_server.serve_forever, args=(0.01,), daemon=True).start()
        registry_path = tmp_path / "registry.txt"
        registry_path.write_text(build_registry(f"http://127.0.0.1:{http_server.server_port}"))
        monkeypatch.setattr(downloads, "REGISTRY_PATH", registry_path)
        monkeypatch.setattr("pooch.core.time", SimpleNamespace(sleep=lambda seconds: None))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield http_server
        http_server.shutdown()


def read_directory(directory):
    return {path.name: path.read_bytes() for path in Path(directory).iterdir()}


def test_fetch_downloads_a_file_once(server):
    for _ in range(2):
        assert downloads.fetch("set/good").read_bytes() == CONTENT
    assert read_directory("public/set") == {"good": CONTENT}
    assert server.requested_paths == ["/good"]


def test_fetch_requests_an_archive_once_and_extracts_only_registered_members(server):
    assert {name: downloads.fetch(f"many/{name}").read_bytes() for name in MEMBERS} == MEMBERS
    assert read_directory("public/many") == MEMBERS
    assert server.requested_paths == ["/many.tar.gz"]
    assert not list(Path().rglob("up"))


@pytest.mark.parametrize(("name", "content"), [("set/good", CONTENT), ("many/a", b"aaa")])
def test_fetch_retries_a_rate_limited_host_and_succeeds_on_a_rerun(server, name, content):
    server.rate_limited_count = 9
    with pytest.raises(UserError, match=r"\(429 Too Many Requests\); run the same command again"):
        downloads.fetch(name)
    assert len(server.requested_paths) == 5
    assert downloads.fetch(name).read_bytes() == content
    assert len(server.requested_paths) == 10


def test_fetch_extracts_a_member_to_its_registered_subdirectory(server):
    server.files["/many.tar.gz"] = build_archive({"deep/down/d": CONTENT})
    assert downloads.fetch("many/deep/d").read_bytes() == CONTENT


def test_fetch_skips_a_member_with_the_wrong_hash(server):
    server.files["/many.tar.gz"] = build_archive(MEMBERS | {"b": b"changed"})
    with pytest.raises(UserError, match=r"no b with the expected SHA-256.*its files in \S+/many"):
        downloads.fetch("many/b")
    assert read_directory("public/many") == {"a": b"aaa", "c": b"ccc"}


@pytest.mark.parametrize(
    "body", [b"<html>sign in</html>", build_archive(MEMBERS)[:40]], ids=["html", "truncated"]
)
def test_fetch_leaves_no_files_from_a_damaged_archive(server, body):
    server.files["/many.tar.gz"] = body
    with pytest.raises(UserError, match=r"could not download \S+many.tar.gz"):
        downloads.fetch("many/a")
    assert not read_directory("public/many")


@pytest.mark.parametrize("name", ["other", "broken", "absent"])
def test_failed_download_leaves_no_file_and_names_the_destination(server, name):
    with pytest.raises(UserError, match=f"put that file at mine/set/{name}"):
        downloads.fetch(f"set/{name}", data_dir="mine")
    assert not read_directory("mine/set")


def test_connection_error_names_the_url_and_the_destination(server):
    server.shutdown()
    server.server_close()
    with pytest.raises(
        UserError, match=r"download http\S+/good \(ConnectionError\).*at mine/set/good"
    ):
        downloads.fetch("set/good", data_dir="mine")


def test_fetch_rejects_an_edited_file_without_replacing_it(server):
    downloads.fetch("many/a").write_bytes(b"my edit")
    Path("public/many/b").unlink()
    assert downloads.fetch("many/b").read_bytes() == b"bbb"
    with pytest.raises(UserError, match="differs from the published file"):
        downloads.fetch("many/a")
    assert Path("public/many/a").read_bytes() == b"my edit"


def test_every_registered_file_has_a_url_pinned_to_a_commit():
    registry = downloads.read_registry(downloads.REGISTRY_PATH)
    for name, sha256 in registry.hashes.items():
        url = registry.urls.get(name) or registry.urls[name.partition("/")[0] + "/"]
        assert len(sha256) == 64
        assert re.match(r"https://.*/[0-9a-f]{40}\b", url)
