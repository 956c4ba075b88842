"""The part of the Hugging Face hub that serves files, on the loopback interface."""

import hashlib
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

from huggingface_hub import constants


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        _, owner, repo, _, revision, file = map(unquote, self.path.split("/", 5))
        revisions = self.server.repos.get(f"{owner}/{repo}", {})
        by_commit = {hashlib.sha1(bytes(folder)).hexdigest(): folder for folder in revisions.values()}
        folder = (revisions | by_commit).get(revision)
        is_found = folder and (folder / file).is_file()
        content = (folder / file).read_bytes() if is_found else b""
        self.send_response(200 if is_found else 404)
        if folder:
            self.send_header("X-Repo-Commit", hashlib.sha1(bytes(folder)).hexdigest())
        if not is_found:
            self.send_header(
                "X-Error-Code", "EntryNotFound" if folder else "RevisionNotFound" if revisions else "RepoNotFound"
            )
        self.send_header("ETag", f'"{hashlib.sha1(content).hexdigest()}"')
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        if self.command == "GET":
            self.server.downloads.append(file)
            self.wfile.write(content)

    do_GET = do_HEAD

    def log_message(self, *_):
        pass


@contextmanager
def serving(cache, monkeypatch):
    """The server's `repos` maps OWNER/REPO to the folder of each revision. huggingface_hub reaches nothing else."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.repos, server.downloads = {}, []
        endpoint = f"http://127.0.0.1:{server.server_port}"
        settings = {"HF_HUB_CACHE": str(cache), "HF_HUB_DISABLE_IMPLICIT_TOKEN": True, "HF_HUB_DISABLE_TELEMETRY": True}
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
            monkeypatch.setenv(name, str(value))
        monkeypatch.setenv("HF_ENDPOINT", endpoint)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
