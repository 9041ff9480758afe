"""A Hugging Face Hub on loopback, serving folders as repositories."""

import base64
import hashlib
import json
import re
import tempfile
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

MAY_WRITE = "may-write"
WITHOUT_TERMS, FINE_GRAINED = "of-an-account-without-access", "too-narrow"

_FINE_GRAINED_REFUSAL = (
    "Please enable access to public gated repositories in your fine-grained token settings."
)
_API = re.compile(r"/api/(model|dataset)s/([^/]+/[^/]+)(?:/(revision|tree)/([^/]+)(?:/(.*))?)?")
_FILE = re.compile(r"/(?:(dataset)s/)?([^/]+/[^/]+)/resolve/([^/]+)/(.+)")


@dataclass
class Repository:
    revisions: dict[str, Path]
    token: str | None = None
    """Where set, the repository is gated behind it."""
    commit: str | None = None
    is_private: bool = False

    def resolve(self, revision):
        for name, folder in self.revisions.items():
            commit = self.commit or hashlib.sha1(str(folder).encode()).hexdigest()
            if revision in (name, commit):
                return commit, folder
        return None, None


@dataclass
class MockHub:
    repositories: dict[str, Repository] = field(default_factory=dict)
    downloads: list[str] = field(default_factory=list)
    asked: list[str] = field(default_factory=list)
    tokens: set[str | None] = field(default_factory=set)

    def __post_init__(self):
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.hub = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, daemon=True).start()

    def add(self, name, main, token=None, commit=None, **other_revisions):
        self.repositories[name] = Repository({"main": main, **other_revisions}, token, commit)
        return name

    def close(self):
        self._server.shutdown()
        self._server.server_close()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def parse_request(self):
        is_valid = super().parse_request()
        self.server.hub.tokens.add(self.headers["Authorization"])
        return is_valid

    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        self.server.hub.asked.append(path)
        api, file = _API.fullmatch(path), _FILE.fullmatch(path)
        match = api or file
        token = (self.headers["Authorization"] or "").removeprefix("Bearer ")
        if path == "/api/whoami-v2":
            known = token in (each.token for each in self.server.hub.repositories.values())
            return self._send(200, b'{"name": "tests"}') if known else self._refuse(401, "Invalid")
        repository = self.server.hub.repositories.get(match[2]) if match else None
        if repository is None:
            return self._refuse(404, "RepoNotFound")
        commit, folder = repository.resolve((api[4] or "main") if api else file[3])
        if commit is None:
            return self._refuse(404, "RevisionNotFound")
        files = {p.relative_to(folder).as_posix(): p for p in folder.rglob("*") if p.is_file()}
        if api:
            listing = _listing(api, commit, files, repository.is_private)
            return self._send(200, json.dumps(listing).encode())
        if repository.token and token == FINE_GRAINED:
            return self._send(403, b"", {"X-Error-Message": _FINE_GRAINED_REFUSAL})
        if repository.token and token != repository.token:
            return self._refuse(403 if token == WITHOUT_TERMS else 401, "GatedRepo")
        if file[4] not in files:
            return self._refuse(404, "EntryNotFound")
        body = files[file[4]].read_bytes()
        if self.command == "GET":
            self.server.hub.downloads.append(f"{file[2]}/{file[4]}")
        return self._send(200, body, {"X-Repo-Commit": commit, "ETag": f'"{_blob_id(body)}"'})

    do_HEAD = do_GET

    def do_POST(self):
        """It takes each file within the commit, as the Hub does small ones."""
        hub, body = self.server.hub, self.rfile.read(int(self.headers["Content-Length"]))
        if self.path == "/api/validate-yaml":
            return self._send(200, b"{}")
        if self.headers["Authorization"] != f"Bearer {MAY_WRITE}":
            return self._refuse(401, "Invalid")
        if self.path == "/api/repos/create":
            asked = json.loads(body)
            name = f"{asked['organization']}/{asked['name']}"
            is_private = asked.get("private") or asked.get("visibility") == "private"
            new = Repository({"main": Path(tempfile.mkdtemp(dir="."))}, is_private=is_private)
            status = 200 if hub.repositories.setdefault(name, new) is new else 409
            return self._send(status, json.dumps({"url": f"{hub.url}/{name}"}).encode())
        name, step = re.match(r"/api/models/([^/]+/[^/]+)/(\w+)", self.path).groups()
        if step == "preupload":
            how = {"uploadMode": "regular", "shouldIgnore": False}
            files = [each | how for each in json.loads(body)["files"]]
            return self._send(200, json.dumps({"files": files}).encode())
        folder = hub.repositories[name].revisions["main"]
        for change in map(json.loads, body.splitlines()):
            value = change["value"]
            if change["key"] == "file":
                (folder / value["path"]).write_bytes(base64.b64decode(value["content"]))
            elif change["key"] == "deletedFile":
                (folder / value["path"]).unlink()
        made = {"commitUrl": f"{hub.url}/{name}/commit/{'0' * 40}", "commitOid": "0" * 40}
        return self._send(200, json.dumps(made).encode())

    def _refuse(self, status, code):
        self._send(status, json.dumps({"error": code}).encode(), {"X-Error-Code": code})

    def _send(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": str(len(body)), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)


def _listing(api, commit, files, is_private):
    if api[3] != "tree":
        siblings = [{"rfilename": name} for name in files]
        return {
            "id": api[2],
            "sha": commit,
            "siblings": siblings,
            "private": is_private,
            "tags": [],
        }
    return [
        {"type": "file", "path": name, "size": p.stat().st_size, "oid": _blob_id(p.read_bytes())}
        for name, p in files.items()
        if name.startswith(api[5] or "")
    ]


def _blob_id(body):
    return hashlib.sha1(b"blob %d\0" % len(body) + body).hexdigest()
