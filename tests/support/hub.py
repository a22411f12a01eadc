"""A small Hub on the loopback interface. Its routes, headers and errors are those that `huggingface_hub` reads."""

import contextlib
import hashlib
import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, quote, unquote, urlsplit

_PAGE = 3
_ROUTES = {
    "info": r"/api/models/(?P<repo>[^/]+/[^/]+)(?:/revision/(?P<revision>.+))?",
    "tree": r"/api/models/(?P<repo>[^/]+/[^/]+)/tree/(?P<revision>[^/]+)",
    "storage": r"/storage/(?P<repo>[^/]+/[^/]+)/(?P<revision>[^/]+)/(?P<name>.+)",
    "resolve": r"/(?P<repo>[^/]+/[^/]+)/resolve/(?P<revision>[^/]+)/(?P<name>.+)",
}


@dataclass
class Repository:
    token: str | None = None
    gated: bool = False
    branches: dict = field(default_factory=dict)
    commits: dict = field(default_factory=dict)


class Hub:
    """Files are redirected to a second port and host name, as the real one sends them to other hosts."""

    def __init__(self):
        self.repositories, self.renamed = {}, {}
        self.faults = []  # (route, status or "drop"), each used once
        self.honours_ranges = True
        self._servers = [ThreadingHTTPServer(("127.0.0.1", 0), _Handler) for _ in range(2)]
        self.url = f"http://127.0.0.1:{self._servers[0].server_port}"
        self.storage_url = f"http://localhost:{self._servers[1].server_port}"
        self.forget()
        for server in self._servers:
            server.hub = self
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()

    def forget(self):
        self.requests, self.downloads, self.ranges, self.tokens_at_storage = [], [], [], set()

    def publish(self, repo, files, branch="main", **access):
        """`files` maps each name to a path or to bytes. Returns the commit."""
        repository = self.repositories.setdefault(repo, Repository(**access))
        commit = hashlib.sha1(f"{repo}{len(repository.commits)}".encode()).hexdigest()
        repository.commits[commit] = {
            name: content if isinstance(content, bytes) else content.read_bytes() for name, content in files.items()
        }
        repository.branches[branch] = commit
        return commit

    def stop(self):
        while self._servers:
            server = self._servers.pop()
            server.shutdown()
            server.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server.hub, urlsplit(self.path).path
        matches = ((route, match) for route, pattern in _ROUTES.items() if (match := re.fullmatch(pattern, path)))
        route, match = next(matches, (None, None))
        hub.requests.append(route)
        if route is None:
            return self._send(404)
        self.fault = hub.faults.pop(0)[1] if hub.faults and hub.faults[0][0] == route else None
        if isinstance(self.fault, int):
            return self._send(self.fault, {"Retry-After": 0})
        repo = match["repo"]
        if repo in hub.renamed:
            return self._send(307, {"Location": self.path.replace(repo, hub.renamed[repo], 1)})
        repository = hub.repositories.get(repo)
        is_allowed = repository and (not repository.token or self._token() == repository.token or route == "storage")
        if repository and repository.gated:  # anyone may list it
            if not is_allowed and route == "resolve":
                return self._send(401, {"X-Error-Code": "GatedRepo"})
        elif not is_allowed:  # a stranger is not told whether it exists
            return self._send(404, {"X-Error-Code": "RepoNotFound"}) if self._token() else self._send(401)
        revision = unquote(match["revision"] or "main")
        if (commit := repository.branches.get(revision, revision)) not in repository.commits:
            return self._send(404, {"X-Error-Code": "RevisionNotFound"})
        name = unquote(match.groupdict().get("name", ""))
        return getattr(self, f"_{route}")(repo, commit, repository.commits[commit], name)

    do_HEAD = do_GET

    def _info(self, repo, commit, files, _):
        self._send(200, body=json.dumps({"id": repo, "sha": commit}).encode())

    def _tree(self, repo, commit, files, _):
        entries = [{"type": "file", "path": name, "size": len(data), "oid": "0"} for name, data in files.items()]
        folders = sorted({name.rpartition("/")[0] for name in files} - {""})
        entries = [{"type": "directory", "path": folder, "oid": "0"} for folder in folders] + entries
        start = int(parse_qs(urlsplit(self.path).query).get("cursor", [0])[0])
        following = f"{self.server.hub.url}{urlsplit(self.path).path}?cursor={start + _PAGE}"
        headers = {"Link": f'<{following}>; rel="next"'} if start + _PAGE < len(entries) else {}
        self._send(200, headers, json.dumps(entries[start : start + _PAGE]).encode())

    def _resolve(self, repo, commit, files, name):
        if name not in files:
            return self._send(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        headers = {
            "Location": f"{self.server.hub.storage_url}/storage/{repo}/{commit}/{quote(name)}",
            "X-Repo-Commit": commit,
            # With the name, since tests publish one file under several.
            "X-Linked-Etag": f'"{hashlib.sha256(name.encode() + files[name]).hexdigest()}"',
            "X-Linked-Size": len(files[name]),
        }
        return self._send(302, headers)

    def _storage(self, repo, commit, files, name):
        hub, data = self.server.hub, files[name]
        hub.tokens_at_storage.add(self._token())
        if not (asked := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))):
            hub.downloads.append(name)
            return self._send(200, body=data)
        start, stop = int(asked[1]), min(int(asked[2] or len(data)) + 1, len(data))
        hub.ranges.append((name, start, stop))
        if not hub.honours_ranges:
            return self._send(200, body=data)
        return self._send(206, {"Content-Range": f"bytes {start}-{stop - 1}/{len(data)}"}, data[start:stop])

    def _token(self):
        return self.headers.get("Authorization", "").removeprefix("Bearer ") or None

    def _send(self, status, headers=(), body=b""):
        self.send_response(status)
        for name, value in {**dict(headers), "Content-Length": len(body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET" and body:
            with contextlib.suppress(ConnectionError):  # a reader of headers hangs up early
                self.wfile.write(body[: len(body) // 2] if self.fault == "drop" else body)

    def log_message(self, *arguments):
        pass
