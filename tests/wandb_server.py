"""As much of W&B's server, on loopback, as its real client needs to write and to resume a run."""

import gzip
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request = json.loads(gzip.decompress(body) if body[:2] == b"\x1f\x8b" else body or "{}")
        if found := re.fullmatch(r"/files/\w+/\w+/(\w+)/file_stream", self.path):
            chunk = request.get("files", {}).get("wandb-history.jsonl", {"offset": 0, "content": []})
            lines = self.server.histories[found[1]]  # a line at a used offset is overwritten
            lines.update(enumerate(map(json.loads, chunk["content"]), chunk["offset"]))
            answer = {"exitcode": None, "limits": {}}
        else:
            answer = {"data": self.query(request.get("query", ""), request.get("variables") or {})}
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    def query(self, text, variables):
        name, entity = variables.get("name"), {"name": "team", "id": "1"}
        project = {"id": "1", "name": "zenith", "entity": entity}
        run = {"id": name, "name": name, "displayName": name, "config": "{}", "project": project}
        if "upsertBucket" in text:
            self.server.histories.setdefault(name or variables["id"], {})
            return {"upsertBucket": {"bucket": run, "inserted": True}}
        if "historyTail" in text:
            lines = self.server.histories.get(name)
            tail = json.dumps([json.dumps(lines[max(lines)])] if lines else [])
            counts = {"historyLineCount": len(lines or ()), "eventsLineCount": 0, "logLineCount": 0}
            rest = {"summaryMetrics": "{}", "eventsTail": "[]", "wandbConfig": '{"t": 1}', "tags": []}
            return {"model": project | {"bucket": lines and run | counts | rest | {"historyTail": tail}}}
        if "createRunFiles" in text:
            return {"createRunFiles": {"runID": "1", "uploadHeaders": [], "files": []}}
        return {"viewer": {"id": "1", "entity": "team", "username": "me", "teams": {"edges": []}}}

    def log_message(self, *_):
        pass


@contextmanager
def wandb_server():
    """Yields its URL, and the history of each run, by line number."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.histories = {}
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", server.histories
        finally:
            server.shutdown()
