"""Servers on loopback: one that stands before the S3 server and can fail, and a plain one."""

import http.client
import re
import threading
from collections import Counter
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

DROP = (0, "the connection is closed with no answer")


@contextmanager
def serving(respond):
    """Yields a URL. `respond(request, body)` gives a status, headers and a body, or None."""

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def handle_any(self):
            answer = respond(self, self.rfile.read(int(self.headers.get("Content-Length", 0))))
            if answer is None:
                self.close_connection = True
                return
            status, headers, body = answer
            self.send_response_only(status)
            for name, value in headers:
                if name.lower() not in ("content-length", "transfer-encoding", "connection"):
                    self.send_header(name, value)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        do_GET = do_PUT = do_POST = do_DELETE = handle_any

    class Server(ThreadingHTTPServer):
        request_queue_size = 64

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


class Gateway:
    """Passes requests on, unless `fault(method, key_id)` gives a status and an error code."""

    def __init__(self, endpoint):
        self.address = endpoint.removeprefix("http://")
        self.fault = lambda method, key_id: None
        self.requests = Counter()  # Of pieces that were moved, by method, like the next.
        self.bytes = Counter()
        self.key_ids = []  # That moved pieces, in order.
        self._lock = threading.Lock()

    def respond(self, request, body):
        key_id = re.search(r"Credential=([^/]+)/", request.headers["Authorization"])[1]
        with self._lock:
            fault = self.fault(request.command, key_id)
        if fault == DROP:
            return None
        if fault:
            # As S3 does, it repeats what it was sent.
            text = f"<Error><Code>{fault[1]}</Code><Message>{request.headers}</Message></Error>"
            return fault[0], [], text.encode()
        headers = {name: value for name, value in request.headers.items() if name != "Expect"}
        with closing(http.client.HTTPConnection(self.address)) as server:
            server.request(request.command, request.path, body, headers)
            answer = server.getresponse()
            content = answer.read()
        if "/piece-" in request.path.partition("?")[0] and answer.status == 200:
            with self._lock:
                self.requests[request.command] += 1
                self.bytes[request.command] += len(body) + len(content)
                if key_id not in self.key_ids:
                    self.key_ids.append(key_id)
        return answer.status, answer.getheaders(), content
