"""A stand-in for the Hugging Face hub on the loopback: the routes that huggingface_hub needs for models.

It keeps each repository's commits in memory. Large files arrive by Git LFS.
"""

import base64
import contextlib
import hashlib
import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import yaml

WRITE_TOKEN, READ_TOKEN = "stand-in-write", "stand-in-read"
LICENSES = {"apache-2.0", "mit", "other", "unknown"}
LARGE_BYTES = 50_000
DATE = "2025-01-01T00:00:00.000Z"


@dataclass
class Repository:
    files: dict[str, bytes] = field(default_factory=lambda: {".gitattributes": b""})
    private: bool = False
    earlier: dict[str, dict[str, bytes]] = field(default_factory=dict)
    """The files of each commit before the newest."""
    tags: list[str] = field(default_factory=list)
    discussions: list[str] = field(default_factory=list)

    @property
    def commit(self):
        return hashlib.sha1(repr(sorted(self.files.items())).encode()).hexdigest()


class Refusal(Exception):
    def __init__(self, status, message, code=None):
        self.reply = (
            status,
            {"error": message, "errors": [{"message": message}]},
            {"X-Error-Code": code or ""},
        )
        self.reply[2]["X-Error-Message"] = message


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories = {}
        self.large_files = {}
        self.before_commit = lambda: None
        self.downloads = []
        self.broken = {}
        """For some files, what a download gets in their place: other bytes, or None for a refusal."""

    def variables(self, token=WRITE_TOKEN):
        """The environment that points huggingface_hub here, and nowhere else."""
        switches = ("XET", "TELEMETRY", "UPDATE_CHECK", "PROGRESS_BARS")
        return {f"HF_HUB_DISABLE_{name}": "1" for name in switches} | {
            "HF_ENDPOINT": self.url,
            "HF_TOKEN": token,
            "no_proxy": "127.0.0.1",
        }


@contextlib.contextmanager
def running():
    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()


def blob_id(data):
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def answer(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        try:
            status, content, headers = self.route()
        except Refusal as refusal:
            status, content, headers = refusal.reply
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(data)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)

    do_GET = do_HEAD = do_POST = do_PUT = answer

    def log_message(self, *_):
        pass

    def route(self):
        name = r"([^/]+/[^/]+)"
        routes = {
            "/api/repos/create": self.create,
            "/api/validate-yaml": self.validate,
            f"/api/models/{name}(?:/revision/[^/]+)?": self.info,
            f"/api/models/{name}/tree/([^/]+)": self.tree,
            f"/api/models/{name}/commits/main": self.commits,
            f"/api/models/{name}/refs": self.refs,
            f"/api/models/{name}/discussions": self.discussions,
            f"/api/models/{name}/settings": self.settings,
            f"/api/models/{name}/preupload/main": self.preupload,
            f"/api/models/{name}/commit/main": self.commit,
            rf"/{name}\.git/info/lfs/objects/batch": self.batch,
            "/large/(.+)": self.store,
            f"/{name}/resolve/[^/]+/(.+)": self.resolve,
        }
        if self.token not in ("", READ_TOKEN, WRITE_TOKEN):
            raise Refusal(401, "Invalid credentials in Authorization header")
        for pattern, route in routes.items():
            if match := re.fullmatch(pattern, unquote(urlsplit(self.path).path)):
                reply = route(*match.groups())
                return (200, *reply) if isinstance(reply, tuple) else (200, reply, {})
        raise Refusal(404, f"The stand-in has no route {self.path}")

    def readable(self, name):
        repository = self.server.repositories.get(name)
        if repository is None or (repository.private and not self.token):
            raise Refusal(404 if self.token else 401, "Repository not found", "RepoNotFound")
        return repository

    def check_writer(self):
        if self.token != WRITE_TOKEN:
            raise Refusal(403, "You have read access but not the required permissions")

    def writable(self, name):
        self.check_writer()
        return self.readable(name)

    def create(self):
        self.check_writer()
        asked = json.loads(self.body)
        name = f"{asked['organization']}/{asked['name']}"
        if name in self.server.repositories:
            raise Refusal(409, "You already created this model repo")
        self.server.repositories[name] = Repository(private=self.asks_for_private())
        return {"url": f"{self.server.url}/{name}"}

    def settings(self, name):
        self.writable(name).private = self.asks_for_private()
        return {}

    def asks_for_private(self):
        asked = json.loads(self.body)
        return asked.get("private", asked.get("visibility") == "private")

    def validate(self):
        match = re.match(r"---\n(.*?)\n---\n", json.loads(self.body)["content"], re.DOTALL)
        if match and yaml.safe_load(match[1]).get("license", "unknown") not in LICENSES:
            raise Refusal(400, '"license" must be one of the known ids')
        return {}

    def info(self, name):
        repository = self.readable(name)
        siblings = [{"rfilename": path} for path in repository.files]
        return {"id": name, "sha": repository.commit, "private": repository.private, "siblings": siblings}

    def tree(self, name, commit):
        def entry(path, data):
            if len(data) <= LARGE_BYTES:
                return {"type": "file", "path": path, "size": len(data), "oid": blob_id(data)}
            lfs = {"oid": hashlib.sha256(data).hexdigest(), "size": len(data), "pointerSize": 130}
            return {
                "type": "file",
                "path": path,
                "size": len(data),
                "oid": blob_id(lfs["oid"].encode()),
                "lfs": lfs,
            }

        repository = self.readable(name)
        return [entry(*file) for file in repository.earlier.get(commit, repository.files).items()]

    def commits(self, name):
        repository = self.readable(name)
        ids = [repository.commit, *reversed(repository.earlier)]
        return [{"id": id_, "authors": [], "date": DATE, "title": "", "message": ""} for id_ in ids]

    def refs(self, name):
        repository = self.readable(name)

        def ref(kind, name):
            return {"name": name, "ref": f"refs/{kind}/{name}", "targetCommit": repository.commit}

        tags = [ref("tags", tag) for tag in repository.tags]
        return {"branches": [ref("heads", "main")], "converts": [], "tags": tags}

    def discussions(self, name):
        shared = {
            "status": "open",
            "createdAt": DATE,
            "isPullRequest": False,
            "repo": {"name": name, "type": "model"},
        }
        titles = enumerate(self.readable(name).discussions, 1)
        listed = [{"num": number, "title": title, **shared} for number, title in titles]
        return {"discussions": listed, "count": len(listed), "start": 0}

    def preupload(self, name):
        self.writable(name)
        modes = {
            f["path"]: "lfs" if f["size"] > LARGE_BYTES else "regular" for f in json.loads(self.body)["files"]
        }
        return {
            "files": [{"path": p, "uploadMode": mode, "shouldIgnore": False} for p, mode in modes.items()]
        }

    def batch(self, name):
        self.writable(name)
        objects = json.loads(self.body)["objects"]
        for item in objects:
            if item["oid"] not in self.server.large_files:
                item["actions"] = {"upload": {"href": f"{self.server.url}/large/{item['oid']}"}}
        return {"transfer": "basic", "objects": objects}

    def store(self, digest):
        if hashlib.sha256(self.body).hexdigest() != digest:
            raise Refusal(400, "The file does not have its hash")
        self.server.large_files[digest] = self.body
        return {}

    def commit(self, name):
        self.server.before_commit()
        repository = self.writable(name)
        files = dict(repository.files)
        for line in map(json.loads, self.body.splitlines()):
            kind, value = line["key"], line["value"]
            if kind == "header" and value.get("parentCommit", repository.commit) != repository.commit:
                raise Refusal(412, "A commit has happened since")
            if kind == "file":
                files[value["path"]] = base64.b64decode(value["content"])
            elif kind == "lfsFile":
                files[value["path"]] = self.server.large_files[value["oid"]]
            elif kind == "deletedFile":
                del files[value["path"]]
        repository.earlier[repository.commit] = repository.files
        repository.files = files
        url = f"{self.server.url}/{name}/commit/{repository.commit}"
        return {"commitOid": repository.commit, "commitUrl": url}

    def resolve(self, name, path):
        repository = self.readable(name)
        if path not in repository.files:
            raise Refusal(404, "Entry not found", "EntryNotFound")
        data = repository.files[path]
        if self.command == "GET":
            self.server.downloads.append(path)
            if (data := self.server.broken.get(path, data)) is None:
                raise Refusal(403, "The signed link has expired")
        return data, {"ETag": f'"{blob_id(data)}"', "X-Repo-Commit": repository.commit}
