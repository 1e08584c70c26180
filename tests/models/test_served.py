import io
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import detbench
from helpers.colour_plugin import NAMES, rectangles

DOCS = Path(__file__).parents[2] / "docs/plugins.md"


class Flaky(BaseHTTPRequestHandler):
    """Finds the rectangles, but is busy at every third request."""

    def do_GET(self):
        self.answer(lambda _: list(NAMES))

    def do_POST(self):
        def found(body):
            boxes = rectangles(np.asarray(Image.open(io.BytesIO(body))))
            return {name: getattr(boxes, name).tolist() for name in ("xyxy", "scores", "labels")}

        self.answer(found)

    def answer(self, content):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.tokens.append(self.headers["Authorization"])
        self.send_response(503 if len(self.server.tokens) % 3 == 1 else 200)
        self.end_headers()
        self.wfile.write(json.dumps(content(body)).encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def service(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Flaky) as server:
        server.tokens = []
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_the_documented_plugin_scores_a_flaky_service(service, painted, monkeypatch):
    code = re.search(r"behind HTTP.*?```python\n(.*?)```", DOCS.read_text(), re.DOTALL)[1]
    Path("served.py").write_text(code)
    monkeypatch.setenv("MY_TOKEN", "opensesame")
    option = {"address": f"http://127.0.0.1:{service.server_port}", "token": "env:MY_TOKEN"}
    run = detbench.run(
        plugin="served.py", detector="served", data=painted, option=option, no_timing=True
    )
    assert run.rows[0].accuracy.ap.value > 0.9
    assert set(service.tokens) == {"Bearer opensesame"}
    assert len(service.tokens) > 1.4 * len(run.dataset)
