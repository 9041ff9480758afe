"""An OpenAI-compatible endpoint on loopback, which can throttle, hang and fail."""

import json
import random
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any


@dataclass
class Response:
    status: int = 200
    body: Any = ""
    headers: dict = field(default_factory=dict)
    delay: float = 0


def completion(content, finish_reason="stop", **more):
    choice = {"finish_reason": finish_reason, "message": {"content": content, **more}}
    return Response(body={"choices": [choice], "usage": {"total_tokens": 10}})


def error(status, message, **headers):
    return Response(status, {"error": {"message": message}}, headers)


HANG_UP = Response(status=0)
FAULTS = {
    "throttled": error(429, "Slow down.", **{"Retry-After": "0.05"}),
    "down": error(503, "Overloaded."),
    "hung": Response(status=0, delay=1),
    "hung up": HANG_UP,
    "a proxy's page": Response(body="<html>Gateway</html>"),
    "empty": completion(""),
    "cut": completion('{"answer": "bl', "length"),
    "refused": completion(None, refusal="I cannot."),
}


def at_random(answer, share, seed=0):
    rng = random.Random(seed)
    return lambda text: rng.choice([*FAULTS.values()]) if rng.random() < share else answer(text)


@dataclass
class Call:
    path: str
    headers: dict
    body: dict
    at: float

    @property
    def text(self):
        """The row that is asked about, which a second attempt repeats after its complaint."""
        content = self.body["messages"][-1]["content"]
        if isinstance(content, list):
            return " ".join(part.get("text", "") for part in content)
        return content.rpartition("for this text:\n\n")[2]


class MockTeacher:
    """`answer` takes a row's text, and gives the reply's text or a `Response`."""

    def __init__(self, answer, latency=0, calls_a_second=None):
        self.answer, self.latency, self.calls_a_second = answer, latency, calls_a_second
        self.calls, self.most_at_once, self.refuses = [], 0, lambda call: None
        self._lock, self._at_once, self._window = threading.Lock(), 0, (0, 0)
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.teacher = self
        self.host = f"http://127.0.0.1:{self._server.server_port}"
        self.keys = {"model": "big", "endpoint": f"{self.host}/v1"}
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    @property
    def asked(self):
        return [each.text for each in self.calls]

    def respond(self, call):
        with self._lock:
            self.calls.append(call)
            response = self.refuses(call) or self._throttled(call.at) or self.answer(call.text)
            self._at_once += 1
            self.most_at_once = max(self.most_at_once, self._at_once)
        response = response if isinstance(response, Response) else completion(response)
        time.sleep(response.delay + self.latency * (response.status == 200))
        with self._lock:
            self._at_once -= 1
        return response

    def _throttled(self, now):
        """In windows of a second, with `Retry-After` in whole seconds, as many gateways do."""
        began, count = self._window if now - self._window[0] < 1 else (now, 0)
        self._window = began, count + 1
        if self.calls_a_second and count >= self.calls_a_second:
            return error(429, "Slow down.", **{"Retry-After": "1"})
        return None


class _Server(ThreadingHTTPServer):
    request_queue_size = 128
    block_on_close = False

    def handle_error(self, *_):
        """A killed client resets its connections."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *args):
        pass

    def do_GET(self):
        self._send(error(404, "Not found."))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        headers = {name.lower(): value for name, value in self.headers.items()}
        self._send(self.server.teacher.respond(Call(self.path, headers, body, time.monotonic())))

    def _send(self, response):
        if not response.status:
            self.close_connection = True
            return
        body = response.body if isinstance(response.body, str) else json.dumps(response.body)
        with suppress(OSError):
            self.send_response(response.status)
            for name, value in {"Content-Length": len(body.encode()), **response.headers}.items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(body.encode())
