"""A teacher behind OpenAI's chat protocol, which Databricks' serving endpoints speak too."""

import json
import os
import queue
import random
import re
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from email.utils import parsedate_to_datetime
from importlib import import_module
from io import BytesIO
from typing import Any
from urllib.parse import urlsplit

from PIL import Image

from ftmagic.host.secrets import scrubbed
from ftmagic.labelling.pacing import MOST_IN_FLIGHT, Limiter
from ftmagic.labelling.store import Reply
from ftmagic.labelling.teacher import Teacher, key_of
from ftmagic.messages import FtmagicError, duration, shortened
from ftmagic.serving.images import RowImage
from ftmagic.serving.predictor import Example
from ftmagic.serving.schemas import parsed
from ftmagic.serving.turns import PLACE, Message, message

_MOST_ERRORS = 6
"""The time-outs and server errors after which a row is left out."""
_FIRST_BACKOFF_SECONDS, _PATIENCE_SECONDS = 0.5, 600.0
_FIRST_TIMEOUT, _SHORTEST_TIMEOUT, _TIMES_THE_SLOWEST = 120.0, 15.0, 5
_MAX_TOKENS = 1024
_OPENAI = "https://api.openai.com/v1"
_PLAIN_HEADERS = ("host", "accept", "connection", "content-", "user-agent", "x-stainless-raw")
# What a server may refuse, by the words in which it says so.
_OPTIONS = {
    "response_format": "response_format|schema|structured",
    "temperature": "temperature",
    "max_tokens": "max_tokens",
    "max_completion_tokens": "max_completion_tokens",
}
_KEPT = "The answers so far are stored, and the same cell goes on from there."


def _library(name: str, package: str) -> Any:
    try:
        return import_module(name)
    except ImportError:
        message = f"This teacher is asked through `{package}`, which is not installed."
        raise FtmagicError(message, f"Run `%pip install {package}`.", id="teacher-failed") from None


class _Again(Exception):
    """The call is to be repeated, and is no fault of its row's."""


class _NoReply(Exception):
    def __init__(self, reason: str, *, is_final: bool = False) -> None:
        self.reason, self.is_final = reason, is_final


@dataclass(kw_only=True)
class EndpointTeacher(Teacher):
    address: str
    key_variable: str | None = None
    _refused: set[str] = field(default_factory=set)
    _latencies: deque[float] = field(default_factory=lambda: deque(maxlen=100))
    _throttles: int = 0
    """The pauses since the last reply."""
    _heard_at: float = field(default_factory=time.monotonic)

    @property
    def destination(self) -> str:
        return f"at `{self.address}`"

    @property
    def identity(self) -> object:
        return [self.address, self.name]

    @property
    def _is_openais(self) -> bool:
        """Whether the client's own variables, with their key, are meant for this endpoint."""
        return self.address == (os.environ.get("OPENAI_BASE_URL") or _OPENAI).rstrip("/")

    def _connect(self) -> tuple[str, Callable[[], Mapping[str, str]]]:
        """The address, and what gives each request's credentials."""
        if not (name := self.key_variable or ("OPENAI_API_KEY" if self._is_openais else None)):
            return self.address, dict
        if not re.fullmatch(r"[!-~]+", key := os.environ.get(name, "").strip()):
            raise FtmagicError(
                f"The environment variable `{name}` is not set to a key.",
                f'Set it in this kernel, as with `os.environ["{name}"] = getpass.getpass()`.',
                id="teacher-failed",
            )
        return self.address, lambda: {"Authorization": f"Bearer {key}"}

    @property
    def _about_the_key(self) -> str:
        if self.key_variable or self._is_openais:
            return f"Check the key in `{self.key_variable or 'OPENAI_API_KEY'}`."
        return "No key was sent. Name the environment variable that holds it in `api_key_env`."

    def _ask(self, examples: list[Example], finished: Callable[[Example], None]) -> None:
        self._openai = _library("openai", "openai")
        address, self._credentials = self._connect()
        # A redirect would take the rows to an address that the recipe does not name.
        http = self._openai.DefaultHttpxClient(
            follow_redirects=False, event_hooks={"request": [self._sign]}
        )
        about = {"base_url": address, "api_key": "none", "max_retries": 0}
        self._client = self._openai.OpenAI(**about, http_client=http)
        waiting, events = deque(examples), queue.SimpleQueue[Example | Exception | None]()
        self._limiter, threads = Limiter(self.calls_left), min(len(examples), MOST_IN_FLIGHT)
        for _ in range(threads):
            threading.Thread(target=self._work, args=(waiting, events.put), daemon=True).start()
        try:
            while threads:
                if isinstance(event := events.get(), Exception):
                    raise event
                threads -= event is None
                if event:
                    finished(event)
        finally:  # calls in flight are paid for, so their threads still store them
            self._limiter.close()
            self.calls_left = self._limiter.calls_left
        self._client.close()

    def _sign(self, request: Any) -> None:
        """The client adds headers from `OPENAI_` variables, which are for one endpoint alone."""
        for name in [] if self._is_openais else list(request.headers):
            if not name.lower().startswith(_PLAIN_HEADERS):
                del request.headers[name]
        request.headers.update(self._credentials())

    def _work(
        self, waiting: deque[Example], tell: Callable[[Example | Exception | None], None]
    ) -> None:
        try:
            while example := self._next(waiting):
                if self._settle(example):
                    tell(example)
        except Exception as error:
            self._limiter.close()
            tell(error)
        tell(None)

    def _next(self, waiting: deque[Example]) -> Example | None:
        with suppress(IndexError):  # another thread has taken the last
            return None if self._limiter.is_closed else waiting.popleft()
        return None

    def _settle(self, example: Example) -> bool:
        """False where the calls ran out first."""
        errors = Counter[str]()
        while not self.is_settled(example):
            if (began := self._limiter.enter()) is None:
                return False
            failure = self._attempt(example, began, errors["time-out"])
            if not failure:
                continue
            errors[failure.reason] += 1
            if failure.is_final or errors.total() == _MOST_ERRORS:
                self._errors[key_of(example)] = f"no reply came ({failure.reason})"
                return True
            time.sleep(_backoff(errors.total()))
        return True

    def _attempt(self, example: Example, began: float, timeouts: int) -> _NoReply | None:
        """One call, which is stored whatever comes of it, since `max_calls` counts them all."""
        before, failure = self.store.get(key_of(example)), None
        reply = before.model_copy(update={"calls": before.calls + 1})
        try:
            try:
                reply = self._with(example, self._call(example, began, timeouts))
            except _Again:
                pass
            except _NoReply as no_reply:
                failure = no_reply
            self.store.put(reply)
        except Exception:
            self._limiter.close()  # before its place is free for the next call
            raise
        finally:
            self._limiter.leave()
        return failure

    def _call(self, example: Example, began: float, timeouts: int) -> Reply:
        openai, request = self._openai, self._request(example)
        slowest = _TIMES_THE_SLOWEST * max(self._latencies.copy(), default=0)
        timeout = max(slowest, _SHORTEST_TIMEOUT) if slowest else _FIRST_TIMEOUT
        try:
            create = self._client.chat.completions.with_raw_response.create
            body = create(**request, timeout=min(timeout * 2**timeouts, _PATIENCE_SECONDS)).text
        except openai.APITimeoutError:
            self._limiter.allow(-1)
            raise self._unless_hopeless("time-out") from None
        except openai.APIConnectionError as error:
            if isinstance(error.__cause__, FtmagicError):
                raise error.__cause__ from None
            if not self._latencies and type(error.__cause__).__name__ == "ConnectError":
                cause = f"cannot be reached: {self._hidden(str(error.__cause__))}"
                raise self._failure(cause, "Check its address, and that it runs.") from None
            raise self._unless_hopeless("the connection broke") from None
        except openai.APIStatusError as error:
            raise self._meaning_of(error.response, request, began) from None
        if not (reply := _reply_in(body)):
            raise self._unless_hopeless("the response is no chat completion")
        self._latencies.append((now := time.monotonic()) - began)
        # Calls side by side share their time, or a server's queue would make it look slow.
        seconds = max(now - max(began, self._heard_at), 0)
        self._heard_at, self._throttles = now, 0
        self._limiter.allow(1)
        return reply.model_copy(update={"seconds": seconds})

    def _request(self, example: Example) -> dict[str, Any]:
        form, before = self.lesson.form, self.store.get(key_of(example))
        schema = None if "response_format" in self._refused else form.schema
        turns = self.lesson.conversation(example, in_json=bool(schema))
        if before.attempts and before.text and not before.failure:
            why = self.stored(example).reason
            again = f"That does not fit, because {why}. Answer again for this text:\n\n"
            turns += [message("assistant", before.text), message("user", again + example.shown)]
        # A model that reasons may use up the limit before it answers.
        limit = "max_completion_tokens" if "max_tokens" in self._refused else "max_tokens"
        options: dict[str, Any] = {"temperature": 0, limit: _MAX_TOKENS * 4**before.attempts}
        if schema:
            stated = {"name": "answer", "schema": schema, "strict": form.task.kind != "json"}
            options["response_format"] = {"type": "json_schema", "json_schema": stated}
        options |= {"tools": example.tools} if example.tools else {}
        kept = {name: each for name, each in options.items() if name not in self._refused}
        return {"model": self._model, "messages": _in_the_protocol(turns), **kept}

    @property
    def _model(self) -> str:
        return self.name

    def _meaning_of(self, response: Any, request: Mapping[str, object], began: float) -> Exception:
        status, said = response.status_code, self._hidden(response.text)
        if status in (401, 403):
            return self._failure(f"refuses the key ({status}): {said}", self._about_the_key)
        if status == 402 or "insufficient_quota" in response.text:
            return self._failure(f"has no credit left: {said}", _KEPT)
        if status in (404, 405) or status < 400:
            fix = "Check the model's name, and the address, which mostly ends in `/v1`."
            return self._failure(f"answers {status}: {said}", fix)
        if (wait := _retry_after(response.headers)) is not None or status == 429:
            self._throttle(wait, began)
            return _Again()
        if status >= 500 or status in (408, 409):
            return self._unless_hopeless(f"status {status}")
        for name, words in _OPTIONS.items():
            if name in request and re.search(words, response.text):
                self._refused.add(name)
                return _Again()
        # Once it has replied, a refusal is about this row, and its text may quote that.
        return _NoReply(f"status {status}" + f": {said}" * (not self._latencies), is_final=True)

    def _throttle(self, asked: float | None, began: float) -> None:
        self._throttles += time.monotonic() >= self._limiter.paused_until
        self._limiter.pause(_backoff(self._throttles) if asked is None else asked, began)
        if (silence := self._limiter.paused_until - self._heard_at) > _PATIENCE_SECONDS:
            raise self._failure(f"allows no call for {duration(silence)}", _KEPT)

    def _unless_hopeless(self, reason: str) -> Exception:
        if (silence := time.monotonic() - self._heard_at) > _PATIENCE_SECONDS:
            return self._failure(f"has given no reply for {duration(silence)} ({reason})", _KEPT)
        return _NoReply(reason)

    def _failure(self, cause: str, fix: str) -> FtmagicError:
        message = f"The teacher `{self.name}` {self.destination} {cause.rstrip('.')}."
        return FtmagicError(message, fix, id="teacher-failed")

    def _hidden(self, text: str) -> str:
        """A server may quote the key that it was sent."""
        for value in self._credentials().values():
            text = text.replace(value.rpartition(" ")[2], "***")
        return shortened(" ".join(scrubbed(text).split()), 300)


@dataclass(kw_only=True)
class DatabricksTeacher(EndpointTeacher):
    """A Databricks serving endpoint as a teacher.

    The SDK finds the workspace and renews its token. Its own OpenAI client is deprecated.
    """

    address: str = ""

    @property
    def destination(self) -> str:
        return "in your Databricks workspace"

    @property
    def _model(self) -> str:
        return self.name.partition(":")[2].strip()

    @property
    def _about_the_key(self) -> str:
        return "Check that you are signed in, and may query that serving endpoint."

    def _connect(self) -> tuple[str, Callable[[], Mapping[str, str]]]:
        try:
            config = _library("databricks.sdk.core", "databricks-sdk").Config()
        except ValueError as error:
            fix = "Outside Databricks, set `DATABRICKS_HOST` and `DATABRICKS_TOKEN`."
            raise self._failure(f"needs you to sign in: {scrubbed(str(error))}", fix) from None
        host = urlsplit(config.host)
        return f"{host.scheme}://{host.netloc}/serving-endpoints", config.authenticate


def _backoff(failures: int) -> float:
    return float(min(_FIRST_BACKOFF_SECONDS * 2 ** (failures - 1), 30) * random.uniform(0.5, 1))


def _retry_after(headers: Mapping[str, str]) -> float | None:
    """The header is a number of seconds or a date. OpenAI also sends milliseconds."""
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        if re.fullmatch(r"\d{1,12}(\.\d+)?", value := headers.get(name, "").strip()):
            return float(value) * unit
    with suppress(ValueError):
        return max(parsedate_to_datetime(value).timestamp() - time.time(), 0)
    return None


def _reply_in(body: str) -> Reply | None:
    try:
        completion = json.loads(body)
        choice = completion["choices"][0]
        said, ending = choice["message"], choice.get("finish_reason")
        text = said.get("content") or ""
        if isinstance(text, list):  # as a reasoning model's on Databricks
            text = "".join(part["text"] for part in text if part.get("type") == "text")
        calls = [_call_of(each["function"]) for each in said.get("tool_calls") or ()]
        is_refused = said.get("refusal") or ending == "content_filter"
        is_cut = ending == "length" or any(each["arguments"] is None for each in calls)
        failure = "the teacher refused" if is_refused else "the reply was cut" if is_cut else None
        return Reply(
            key="",
            text=json.dumps(calls, ensure_ascii=False) if calls else text,
            failure=failure,
            attempts=1,
            calls=1,
            tokens=(completion.get("usage") or {}).get("total_tokens") or 0,
        )
    except (ValueError, LookupError, TypeError, AttributeError):
        return None


def _call_of(function: Mapping[str, Any]) -> dict[str, object]:
    given = function.get("arguments") or "{}"
    return {"name": function["name"], "arguments": parsed(given) if type(given) is str else given}


def _in_the_protocol(turns: list[Message]) -> list[dict[str, object]]:
    """Every tool call has an id there, which its result repeats."""
    sent, unanswered = [], deque[str]()
    for number, turn in enumerate(turns):
        own: dict[str, object] = {"role": turn["role"], "content": _content_of(turn)}
        if calls := turn.get("tool_calls"):
            ids = [call.get("id") or f"call_{number}_{n}" for n, call in enumerate(calls)]
            functions = (call["function"] for call in calls)
            as_text = [it | {"arguments": json.dumps(it["arguments"])} for it in functions]
            own["tool_calls"] = [
                {"id": id, "type": "function", "function": function}
                for id, function in zip(ids, as_text, strict=True)
            ]
            unanswered = deque(ids)
        if turn["role"] == "tool":
            own["tool_call_id"] = turn.get("tool_call_id") or (unanswered or deque([""])).popleft()
        sent.append(own)
    return sent


def _content_of(turn: Message) -> object:
    if not (images := turn.get("images")):
        return turn["content"]
    parts: list[object] = []
    for text, image in zip(turn["content"].split(PLACE), [*images, None], strict=True):
        parts += [{"type": "text", "text": text}] if text.strip() else []
        parts += [{"type": "image_url", "image_url": {"url": _address_of(image)}}] if image else []
    return parts


def _address_of(image: RowImage) -> str:
    kind = Image.open(BytesIO(image.content)).get_format_mimetype()
    return image.inline.replace("data:;", f"data:{kind};", 1)
