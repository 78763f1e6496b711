"""A stand-in for the Hub on loopback, with enough of its API to push and load models, tokenizers and datasets."""

import base64
import hashlib
import json
import os
import re
import socket
import sys
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

HOST, USER, TOKEN = "127.0.0.1", "someone", "hf_dummy"
_API = re.compile(r"/api/(?:models/|(?=datasets/))((?:datasets/)?[^/]+/[^/]+)(?:/([a-z-]+)(?:/([^/]+)/?(.*))?)?")
_FILE = re.compile(r"/(.+?)/resolve/([^/]+)/(.+)")


@dataclass
class Repository:
    files: dict[str, bytes] = field(default_factory=dict)
    private: bool = False
    commits: int = 0
    branches: dict[str, "Repository"] = field(default_factory=dict)  # and pull requests

    def at(self, revision):
        known = {x.sha: x for x in (*self.branches.values(), self)} | self.branches
        return self if revision in (None, "main") else known.get(revision)

    @property
    def sha(self):
        return hashlib.sha1(repr(sorted(self.files.items())).encode()).hexdigest()

    def entries(self):
        folders = {name.rpartition("/")[0] for name in self.files} - {""}
        return [{"type": "directory", "path": name, "oid": self.sha} for name in folders] + [
            {"type": "file", "path": name, "size": len(x), "oid": hashlib.sha1(x).hexdigest()}
            for name, x in self.files.items()
        ]


class StandInHub(ThreadingHTTPServer):
    """Serves inside a `with` block. `repositories` is keyed by `user/name` or `datasets/user/name`."""

    def __init__(self):
        super().__init__((HOST, 0), _Handler)
        self.url = f"http://{HOST}:{self.server_port}"
        self.repositories: dict[str, Repository] = {}
        self.refuses_commits = False

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def environment(self, home):
        """For a new process that knows only this Hub, and caches in `home`."""
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        hub = {"HF_ENDPOINT": self.url, "HF_TOKEN": TOKEN, "HF_HUB_DISABLE_XET": "1", "HF_HOME": str(home)}
        return inherited | hub | {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_UPDATE_DOWNLOAD_COUNTS": "0"}

    def serve_this_process(self, monkeypatch, home):
        """The same for libraries that are already imported. No other host can be reached meanwhile."""
        import datasets.config
        import huggingface_hub.hf_api
        from huggingface_hub import HfFileSystem, constants

        monkeypatch.setenv("HF_TOKEN", TOKEN)
        template = self.url + "/{repo_id}/resolve/{revision}/{filename}"
        settings = {"ENDPOINT": self.url, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_CACHE": str(home / "hub")}
        settings |= {"HF_HUB_DISABLE_XET": True, "HF_HUB_OFFLINE": False, "HF_TOKEN_PATH": str(home / "token")}
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", self.url)
        monkeypatch.setattr("transformers.utils.hub._hf_api", None)
        monkeypatch.setattr(datasets.config, "HF_ENDPOINT", self.url)
        monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
        monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", home / "datasets")
        HfFileSystem.clear_instance_cache()
        resolve = socket.getaddrinfo

        def resolve_loopback(host, *rest, **named):
            assert host == HOST, f"A request for {host} went past the stand-in."
            return resolve(host, *rest, **named)

        monkeypatch.setattr(socket, "getaddrinfo", resolve_loopback)

    def handle_error(self, *details):
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(*details)


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def _reply(self, content, status=200, headers=None):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def _missing(self, code, headers=None):
        self._reply({"error": code}, 404, {"X-Error-Code": code, **(headers or {})})

    def _handle(self):
        path, body = unquote(urlsplit(self.path).path), self.rfile.read(int(self.headers.get("Content-Length", 0)))
        signed_in = self.headers.get("Authorization") == f"Bearer {TOKEN}"
        if path == "/api/validate-yaml":
            return self._reply({})
        if path == "/api/repos/create":
            return self._create(json.loads(body)) if signed_in else self._reply({"error": "Invalid token."}, 401)
        match = _API.fullmatch(path) or _FILE.fullmatch(path)
        repository = match and self.server.repositories.get(match[1])
        if not repository or (repository.private and not signed_in):
            return self._missing("RepoNotFound")
        revision = match[2 if match.re is _FILE else 3]
        if match.re is _API and match[2] == "branch":
            repository.branches.setdefault(revision, Repository(dict(repository.files)))
            return self._reply({})
        if not (branch := repository.at(revision)):
            return self._missing("RevisionNotFound")
        if match.re is _FILE:
            return self._file(branch, match[3])
        if match[2] == "commit" and "create_pr=1" in self.path:
            repository.branches["pull-request"] = branch = Repository(dict(branch.files))
        return self._api(branch, match[1], match[2], match[4], body)

    do_GET = do_HEAD = do_POST = _handle

    def _create(self, request):
        prefix = "datasets/" if request.get("type") == "dataset" else ""
        name = f"{prefix}{request['organization'] or USER}/{request['name']}"
        exists = name in self.server.repositories
        private = request.get("private") or request.get("visibility") == "private"
        self.server.repositories.setdefault(name, Repository(private=private))
        self._reply({"url": f"{self.server.url}/{name}"}, 409 if exists else 200)

    def _file(self, repository, name):
        headers = {"X-Repo-Commit": repository.sha}
        if name not in repository.files:
            return self._missing("EntryNotFound", headers)
        content = repository.files[name]
        headers["ETag"] = f'"{hashlib.sha1(content).hexdigest()}"'
        if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            return self._reply(content[int(span[1]) : int(span[2]) + 1], 206, headers)
        return self._reply(content, 200, headers)

    def _api(self, repository, name, action, folder, body):
        if action == "preupload":
            files = json.loads(body)["files"]
            return self._reply({"files": [x | {"uploadMode": "regular", "shouldIgnore": False} for x in files]})
        if action == "commit":
            return self._commit(repository, name, body)
        if action == "paths-info":
            return self._reply([x for x in repository.entries() if x["path"] in unquote(body.decode())])
        if action == "tree":
            prefix, recursive = f"{folder}/" if folder else "", "recursive=true" in self.path.lower()
            below = [x for x in repository.entries() if x["path"].startswith(prefix)]
            found = [x for x in below if recursive or "/" not in x["path"].removeprefix(prefix)]
            return self._missing("EntryNotFound") if folder and not found else self._reply(found)
        info = {"id": name.removeprefix("datasets/"), "sha": repository.sha, "private": repository.private}
        return self._reply(info | {"siblings": [{"rfilename": x} for x in repository.files]})

    def _commit(self, repository, name, body):
        if self.server.refuses_commits:
            return self._reply({"error": "The storage limit is reached."}, 403)
        for change in map(json.loads, body.splitlines()):
            if change["key"] == "file":
                repository.files[change["value"]["path"]] = base64.b64decode(change["value"]["content"])
            elif change["key"] == "deletedFile":
                del repository.files[change["value"]["path"]]
        repository.commits += 1
        sha = repository.sha
        url = f"{self.server.url}/{name}"
        return self._reply({"commitUrl": f"{url}/commit/{sha}", "commitOid": sha, "pullRequestUrl": None})
