"""A stand-in for the Hugging Face Hub on loopback, with the routes that reading a repo needs."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "a" * 40


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in ({"Content_Length": len(body)} | headers).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        route = re.fullmatch(r"(/api)?(?:/datasets|/models)?/([^/]+/[^/]+)(?:/([\w-]+)/([^/]+)/?(.*))?", path)
        if not route or route[2] not in self.server.repos:
            return self.answer(404, X_Error_Code="RepoNotFound")
        _, repo, action, _, name = route.groups()
        root = self.server.repos[repo]
        if action == "resolve":
            return self.send_file(root / name)
        entries = [
            {
                "type": "file" if p.is_file() else "directory",
                "path": p.relative_to(root).as_posix(),
                "size": p.stat().st_size,
                "oid": COMMIT,
            }
            for p in sorted(root.rglob("*"))
        ]
        if action == "tree":
            if not (root / name).is_dir():
                return self.answer(404, X_Error_Code="EntryNotFound")
            deep = "recursive=true" in self.path.lower()
            body = [
                e
                for e in entries
                if e["path"].startswith(name) and e["path"] != name and (deep or "/" not in e["path"][len(name) + 1 :])
            ]
        elif action == "paths-info":
            asked = unquote(self.rfile.read(int(self.headers["Content-Length"])).decode())
            body = [entry for entry in entries if re.search(rf'[="]{re.escape(entry["path"])}(&|"|$)', asked)]
        else:
            body = {
                "id": repo,
                "sha": COMMIT,
                "siblings": [{"rfilename": e["path"]} for e in entries if e["type"] == "file"],
            }
        return self.answer(200, json.dumps(body).encode(), Content_Type="application/json")

    do_HEAD = do_POST = do_GET

    def send_file(self, file):
        if not file.is_file():
            return self.answer(404, X_Error_Code="EntryNotFound", X_Repo_Commit=COMMIT)
        content, span = file.read_bytes(), re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        headers = {"ETag": f'"{hashlib.sha256(content).hexdigest()}"', "X_Repo_Commit": COMMIT}
        if self.command == "GET":
            self.server.fetched.add(file.name)
        if span:
            start, stop = int(span[1]), min(int(span[2] or len(content)) + 1, len(content))
            return self.answer(
                206, content[start:stop], Content_Range=f"bytes {start}-{stop - 1}/{len(content)}", **headers
            )
        return self.answer(200, content, **headers)


@contextmanager
def local_hub(repos, monkeypatch, home):
    """Child processes then take it for the Hub."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.repos, server.fetched = repos, set()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HOME", str(home))
        monkeypatch.setenv("HF_UPDATE_DOWNLOAD_COUNTS", "0")
        try:
            yield server
        finally:
            server.shutdown()
