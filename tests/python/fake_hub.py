"""A hub on loopback that serves model folders, and fails where a test tells it to."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

COMMIT = "a" * 40
SILENCE = 0


class FakeHub(ThreadingHTTPServer):
    def __init__(self, folders):
        super().__init__(("127.0.0.1", 0), Handler)
        self.folders = folders
        self.faults = {}
        """A status or SILENCE, by a pattern for requests such as "GET /a/b/resolve/main/x"."""
        self.requests = []

    def environment(self, home):
        return {
            "HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}",
            "HF_HOME": str(home),
            "HF_HUB_CACHE": str(home / "hub"),
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_ETAG_TIMEOUT": "60",
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
        }

    def was_asked_for(self, file):
        return any(r.startswith("GET") and r.endswith(f"/{file}") for r in self.requests)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = self.path.partition("?")[0]
        request = f"{self.command} {path}"
        self.server.requests.append(request)
        for pattern, status in self.server.faults.items():
            if re.search(pattern, request):
                return None if status == SILENCE else self.answer(status)
        if listing := re.fullmatch(r"/api/models/(\w+/\w+)/tree/\w+", path):
            files = [
                {"type": "file", "path": file.name, "size": file.stat().st_size, "oid": COMMIT}
                for file in self.server.folders[listing[1]].iterdir()
            ]
            return self.answer(200, json.dumps(files).encode())
        if not (wanted := re.fullmatch(r"/(\w+/\w+)/resolve/\w+/(.+)", path)):
            return self.answer(404)
        if not (file := self.server.folders[wanted[1]] / wanted[2]).exists():
            return self.answer(404, headers={"X-Error-Code": "EntryNotFound"})
        content = file.read_bytes()
        return self.answer(200, content, {"ETag": hashlib.sha1(content).hexdigest()})

    do_HEAD = do_GET

    def answer(self, status, content=b"", headers=None):
        self.send_response(status)
        usual = {"Content-Length": len(content), "X-Repo-Commit": COMMIT}
        for name, value in (usual | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    def log_message(self, *_):
        pass


@contextmanager
def serving(folders):
    with FakeHub(folders) as hub:
        threading.Thread(target=hub.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
