"""A web server on loopback that serves a folder, with ranges, and can be told to misbehave."""

import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

from scripts.benchmarks.servers import LOOPBACK


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, url = self.server, urlsplit(self.path)
        server.requests.append(self.path)
        name = unquote(url.path)
        if status := server.status_for(name):
            return self.answer(status)
        if server.redirect_to:
            return self.answer(302, Location=f"{server.redirect_to}{url.path}?signature=hidden-word")
        if server.authorization and self.headers["Authorization"] != server.authorization:
            return self.answer(401)
        if api := re.fullmatch(r"/storage/v1/b/\w+/o/?(.*)", name):  # Google's JSON API, as far as it is needed
            return self.describe(api[1], parse_qs(url.query).get("prefix", [""])[0])
        path = server.folder / re.sub(r"^/(download/storage/v1/b/\w+/o/)?", "", name)
        if not path.is_file():
            return self.answer(404)
        content, wanted = path.read_bytes(), re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")
        if not (wanted and server.has_ranges):
            return self.answer(200, content)
        return (
            self.answer(206, content[int(wanted[1]) : int(wanted[2]) + 1])
            if int(wanted[1]) < len(content)
            else self.answer(416)
        )

    do_HEAD = do_GET

    def describe(self, name, prefix):
        files = (path for path in self.server.folder.rglob("*") if path.is_file())
        items = [{"name": str(path.relative_to(self.server.folder)), "size": path.stat().st_size} for path in files]
        found = next((item for item in items if item["name"] == name), None)
        listing = {"kind": "storage#objects", "items": [item for item in items if item["name"].startswith(prefix)]}
        self.answer(404) if name and not found else self.answer(200, json.dumps(found or listing).encode())

    def answer(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.server.sent_bytes += len(body)
            self.wfile.write(body)

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 128
    has_ranges, redirect_to, authorization, sent_bytes = True, None, None, 0

    def status_for(self, _name):
        return None

    def handle_error(self, *_):
        """A client may hang up."""


@contextmanager
def serving(folder):
    with Server((LOOPBACK, 0), Handler) as server:
        server.folder, server.requests, server.url = folder, [], f"http://{LOOPBACK}:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
