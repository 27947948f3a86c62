"""A stand-in for the Hugging Face Hub on loopback, with the routes that the real client reads and writes a repo by."""

import base64
import hashlib
import json
import re
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import yaml
from local_storage import Storage

COMMIT = "a" * 40
TOKEN = "hf_" + "t" * 34
LARGE = (".safetensors", ".arrow", ".npy", ".parquet")
REPO_ROUTE = re.compile(r"(?:/api)?(?:/datasets|/models)?/([^/]+/[^/]+?)(?:\.git)?(?:/([\w-]+)/([^/]+)/?(.*))?")


@dataclass
class Repo:
    commits: dict = field(default_factory=lambda: {COMMIT: {".gitattributes": b"*.safetensors filter=lfs\n"}})
    private: bool = False
    kind: str = "model"

    @property
    def head(self):
        return list(self.commits)[-1]

    @property
    def files(self):
        return self.commits[self.head]


@dataclass
class Fault:
    """Requests whose method and path match get this status. `drop` hangs up before the work, `lose` after it."""

    pattern: str
    answer: int | str
    times: int = 1
    headers: dict = field(default_factory=dict)


@cache  # A full-size model's take seconds, and every request needs them.
def digests(content):
    """As Git, and then Git LFS, name it."""
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest(), hashlib.sha256(content).hexdigest()


def entry(name, content):
    described = {"type": "file", "path": name, "size": len(content), "oid": digests(content)[0]}
    pointer = {"oid": digests(content)[1], "size": len(content), "pointerSize": 130}
    return described | {"lfs": pointer} if name.endswith(LARGE) else described


def entries(files):
    folders = {name[: slash.start()] for name in files for slash in re.finditer("/", name)}
    listed = [{"type": "directory", "path": folder, "size": 0, "oid": COMMIT} for folder in sorted(folders)]
    return listed + [entry(name, content) for name, content in sorted(files.items())]


class Handler(BaseHTTPRequestHandler):
    is_lost = False

    def log_message(self, *_):
        pass

    def answer(self, status, body=b"", **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        if self.is_lost and self.command != "GET":
            return
        self.send_response(status)
        for name, value in ({"Content_Length": len(body), "Content_Type": "application/json"} | headers).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body[: len(body) // 2] if self.is_lost else body)

    def read_body(self):
        if self.headers.get("Transfer-Encoding") != "chunked":
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = b""
        while size := int(self.rfile.readline(), 16):
            body += self.rfile.read(size + 2)[:-2]
        self.rfile.readline()
        return body

    def do_GET(self):
        path, body = unquote(urlsplit(self.path).path), self.read_body()
        self.server.requests.append(request := f"{self.command} {path}")
        if fault := next((f for f in self.server.faults if f.times and re.search(f.pattern, request)), None):
            fault.times -= 1
            self.is_lost = fault.answer == "lose"
            if not self.is_lost:
                return fault.answer == "drop" or self.answer(
                    fault.answer, {"error": "As the test asked."}, **fault.headers
                )
        if path.startswith("/storage/"):
            status, reply, headers = self.server.storage.handle(self.command, path.removeprefix("/storage/"), body)
            return self.answer(status, reply, **headers)
        is_known = self.headers.get("Authorization") == f"Bearer {TOKEN}"
        if re.search("/(create|validate-yaml|batch)$|/(commit|preupload|xet-write-token)/", path):
            return self.write(path, body) if is_known else self.answer(401, {"error": "Invalid credentials."})
        route = REPO_ROUTE.fullmatch(path)
        repo = route and self.server.repos.get(route[1])
        if not repo or (repo.private and not is_known):
            return self.answer(404, X_Error_Code="RepoNotFound")
        commit = repo.head if route[3] in (None, "main") else route[3]
        if commit not in repo.commits:
            return self.answer(404, X_Error_Code="RevisionNotFound")
        return self.read(route, repo, commit, body)

    do_HEAD = do_POST = do_PUT = do_GET

    def read(self, route, repo, commit, body):
        (repo_id, action, _, name), files = route.groups(), repo.commits[commit]
        if action == "resolve":
            return self.send_file(name, files.get(name), commit)
        if action == "tree":
            prefix, deep = name and f"{name}/", "recursive=true" in self.path.lower()
            within = [e for e in entries(files) if e["path"].startswith(prefix)]
            listed = [e for e in within if deep or "/" not in e["path"].removeprefix(prefix)]
            return self.answer(200, listed) if within else self.answer(404, X_Error_Code="EntryNotFound")
        if action == "paths-info":
            asked = unquote(body.decode())
            return self.answer(200, [e for e in entries(files) if re.search(rf'[="]{e["path"]}(&|"|$)', asked)])
        siblings = [{"rfilename": name} for name in files]
        return self.answer(200, {"id": repo_id, "sha": commit, "private": repo.private, "siblings": siblings})

    def send_file(self, name, content, commit):
        if content is None:
            return self.answer(404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)
        span = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        headers = {"ETag": f'"{digests(content)[1]}"', "X_Repo_Commit": commit}
        start, stop = (int(span[1]), min(int(span[2] or len(content)) + 1, len(content))) if span else (0, len(content))
        if self.command == "GET":
            self.server.fetched.add(name.rpartition("/")[2])
            self.server.sent += stop - start
        if span:
            headers["Content_Range"] = f"bytes {start}-{stop - 1}/{len(content)}"
        return self.answer(206 if span else 200, content[start:stop], **headers)

    def write(self, path, body):
        server = self.server
        if path == "/api/validate-yaml":
            yaml.safe_load(json.loads(body)["content"].partition("\n---\n")[0].removeprefix("---\n"))
            return self.answer(200, {"errors": [], "warnings": []})
        if path == "/api/repos/create":
            asked = json.loads(body)
            name, is_private = f"{asked['organization']}/{asked['name']}", asked.get("visibility") == "private"
            status = 409 if name in server.repos else 200
            server.repos.setdefault(name, Repo(private=is_private, kind=asked.get("type", "model")))
            return self.answer(status, {"url": f"{server.url}/{name}"})
        name, action, _, _ = REPO_ROUTE.fullmatch(path).groups()
        repo = server.repos[name]
        if action == "commit":
            return self.commit(name, repo, [json.loads(line) for line in body.splitlines()])
        if action == "preupload":
            ignored = repo.files.get(".gitignore", b"").decode().split()
            modes = [
                {"path": p, "uploadMode": "lfs" if p.endswith(LARGE) else "regular", "shouldIgnore": p in ignored}
                for p in (file["path"] for file in json.loads(body)["files"])
            ]
            return self.answer(200, {"files": modes})
        if action == "xet-write-token":
            grant = {"casUrl": f"{server.url}/storage", "accessToken": "for-storage", "exp": 2**32}
            headers = {"X_Xet_Cas_Url": grant["casUrl"], "X_Xet_Access_Token": "for-storage"}
            return self.answer(200, grant, X_Xet_Token_Expiration=grant["exp"], **headers)
        return self.answer(200, server.storage.lfs_batch(json.loads(body)["objects"], f"{server.url}/storage"))

    def commit(self, name, repo, lines):
        if lines[0]["value"].get("parentCommit", repo.head) != repo.head:
            return self.answer(412, {"error": "A commit has happened since."})
        files = dict(repo.files)
        for kind, value in ((line["key"], line["value"]) for line in lines[1:]):
            if kind == "deletedFile":
                del files[value["path"]]
            elif kind == "file":
                files[value["path"]] = base64.b64decode(value["content"])
            elif value["oid"] in self.server.storage.objects:
                files[value["path"]] = self.server.storage.objects[value["oid"]]
            else:
                return self.answer(400, {"error": "The commit points to a file that was not uploaded."})
        repo.commits[commit := f"{len(repo.commits):040x}"] = files
        return self.answer(200, {"commitOid": commit, "commitUrl": f"{self.server.url}/{name}/commit/{commit}"})


def files_in(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@contextmanager
def local_hub(repos, monkeypatch, home):
    """Child processes then take it for the Hub. `repos` gives a folder for each repo that it starts with."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.repos = {name: Repo({COMMIT: files_in(folder)}) for name, folder in repos.items()}
        server.url, server.storage = f"http://127.0.0.1:{server.server_port}", Storage()
        server.faults, server.requests, server.fetched, server.sent = [], [], set(), 0
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        monkeypatch.setenv("HF_HOME", str(home))
        monkeypatch.setenv("HF_UPDATE_DOWNLOAD_COUNTS", "0")
        for name in ("HF_TOKEN", "HF_TOKEN_PATH", "HUGGING_FACE_HUB_TOKEN", "HF_HUB_CACHE", "HF_HUB_OFFLINE"):
            monkeypatch.delenv(name, raising=False)
        try:
            yield server
        finally:
            server.shutdown()
            digests.cache_clear()
