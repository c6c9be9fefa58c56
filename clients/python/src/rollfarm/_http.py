"""Reaching a farm: addresses, tokens, connections, and when to try again."""

import asyncio
import email.utils
import ipaddress
import json
import logging
import os
import random
import socket
import ssl
import threading
import time
import urllib.request
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any

import httpx

from ._errors import FarmError, FarmUnavailable, from_problem

log = logging.getLogger("rollfarm")

Query = Mapping[str, Any] | None

# A farm that has never answered is more likely a wrong address than one that is restarting.
FIRST_PATIENCE = 3.0
# A reward or a build may take any time, so reads have no limit, and TCP notices a peer that has vanished.
_TIMEOUT = httpx.Timeout(None, connect=10)
_PROBES = [(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)] + [
    (socket.IPPROTO_TCP, getattr(socket, name), value)
    for name, value in {"TCP_KEEPIDLE": 30, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 3}.items()
    if hasattr(socket, name)
]


class Interrupted(FarmUnavailable):
    """A failure that may pass. `unsent` means that the farm did nothing, so that any call can be repeated."""

    unsent = False
    retry_after = 0.0


class Connection:
    """Works from any thread, event loop or forked process, and can be pickled."""

    def __init__(self, url: str | None, token: str | None, ca: str | os.PathLike[str] | None, patience: float) -> None:
        listed = url or os.environ.get("ROLLFARM_URL") or "127.0.0.1:7433"
        self.urls = [_parse_url(one.strip()) for one in listed.split(",") if one.strip()]
        if not self.urls:
            raise ValueError(f"{listed!r} names no farm; give a URL such as https://farm.example.org:7433")
        self.token = (os.environ.get("ROLLFARM_TOKEN", "") if token is None else token).strip()
        if not (self.token.isascii() and self.token.isprintable()):
            raise ValueError("the token has characters that no token has; check ROLLFARM_TOKEN")
        self.ca = ca or os.environ.get("ROLLFARM_CA") or None
        self.patience = patience
        self.answered = False
        self._current = 0
        self._pools: dict[asyncio.AbstractEventLoop, dict[str, httpx.AsyncClient]] = {}
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Connection, (",".join(self.urls), self.token, self.ca, self.patience)

    async def close(self) -> None:
        """Closes the connections of the running loop."""
        with self._lock:
            pools = self._pools.pop(asyncio.get_running_loop(), {})
        for pool in pools.values():
            await pool.aclose()

    async def call(self, method: str, path: str, body: Any = None, *, repeatable: bool, query: Query = None) -> Any:
        content = None if body is None else encode(body)
        answer = await self.transfer(method, path, content, "application/json", repeatable=repeatable, query=query)
        return decode(answer) if answer else None

    async def transfer(
        self,
        method: str,
        path: str,
        content: bytes | None = None,
        kind: str = "",
        *,
        repeatable: bool,
        query: Query = None,
    ) -> bytes:
        retries = Retries(self, repeatable)
        while True:
            try:
                async with self.open(method, path, content, kind, query) as response:
                    return await response.aread()
            except Interrupted as failure:
                await retries.pause(failure)

    async def lines(
        self, method: str, path: str, content: bytes | None = None, query: Query = None
    ) -> AsyncGenerator[dict[str, Any], None]:
        """Makes one try at a stream of JSON lines. A line that was cut short is dropped."""
        async with self.open(method, path, content, "application/json", query) as response:
            # Not aiter_lines, which also splits at characters that JSON leaves unescaped, such as U+0085.
            pieces: list[bytes] = []
            async for chunk in response.aiter_bytes():
                *ends, rest = chunk.split(b"\n")
                for end in ends:
                    line, pieces = b"".join([*pieces, end]), []
                    if line.strip() and (value := decode(line)):
                        yield value
                pieces.append(rest)

    @asynccontextmanager
    async def open(
        self, method: str, path: str, content: bytes | None, kind: str, query: Query
    ) -> AsyncIterator[httpx.Response]:
        url = self.urls[self._current]
        headers = {"Content-Type": kind} if content is not None else {}
        params = {key: value for key, value in (query or {}).items() if value is not None}
        try:
            async with self._pool(url).stream(method, path, content=content, headers=headers, params=params) as reply:
                self.answered = True
                if not reply.is_success:
                    await reply.aread()
                    raise _refusal(reply)
                yield reply
        except httpx.TransportError as error:
            self._turn_from(url)
            said = f"cannot reach the farm at {url}: {str(error) or type(error).__name__}"
            if "CERTIFICATE_VERIFY_FAILED" in said:
                raise FarmError(f"{said}; name its certificate in ROLLFARM_CA") from error
            failure = Interrupted(f"{said}; check ROLLFARM_URL, and that `rollfarm serve` is running")
            failure.unsent = isinstance(error, (httpx.ConnectError, httpx.ConnectTimeout))
            raise failure from error
        except httpx.InvalidURL as error:
            raise ValueError(f"the request cannot be sent: {error}") from None
        except Interrupted as failure:
            if failure.status >= 500:
                self._turn_from(url)
            raise

    def _turn_from(self, url: str) -> None:
        self._current = (self.urls.index(url) + 1) % len(self.urls)

    def _pool(self, url: str) -> httpx.AsyncClient:
        loop = asyncio.get_running_loop()
        with self._lock:
            if loop not in self._pools:
                self._pools = {other: pools for other, pools in self._pools.items() if not other.is_closed()}
            pools = self._pools.setdefault(loop, {})
            if url not in pools:
                pools[url] = self._dial(httpx.URL(url))
            return pools[url]

    def _dial(self, url: httpx.URL) -> httpx.AsyncClient:
        proxy = _proxy_for(url)
        trust = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        if url.scheme == "https":
            trust = ssl.create_default_context()
            try:
                if self.ca:
                    trust.load_verify_locations(self.ca)
            except OSError as error:
                raise FarmError(f"cannot read certificates from {self.ca}: {error}; check ROLLFARM_CA") from error
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=64)
        return httpx.AsyncClient(
            base_url=url,
            headers={"Authorization": f"Bearer {self.token}"} if self.token else {},
            timeout=_TIMEOUT,
            transport=httpx.AsyncHTTPTransport(verify=trust, limits=limits, proxy=proxy, socket_options=_PROBES),
        )


class Retries:
    """Paces the tries of one call, until it has made no progress for the connection's patience."""

    def __init__(self, connection: Connection, repeatable: bool) -> None:
        self._connection = connection
        self._repeatable = repeatable
        self.progress()

    def progress(self) -> None:
        self._since: float | None = None
        self._backoff = 0.05

    async def pause(self, failure: Interrupted) -> None:
        """Returns when it is time for another try, or raises."""
        now, connection = time.monotonic(), self._connection
        self._since = self._since or now
        patience = connection.patience if connection.answered else min(connection.patience, FIRST_PATIENCE)
        # The jitter keeps a trainer's ranks from coming back all at once.
        wait = failure.retry_after + self._backoff * random.uniform(0.5, 1)
        if not (self._repeatable or failure.unsent) or now + wait - self._since > patience:
            raise FarmUnavailable(str(failure), failure.status, failure.kind) from failure.__cause__
        log.log(logging.WARNING if self._backoff >= 1 else logging.DEBUG, "trying again in %.1f s: %s", wait, failure)
        self._backoff = min(self._backoff * 2, 5)
        await asyncio.sleep(wait)


def encode(body: Any, *, ascii_only: bool = True) -> bytes:
    """Leaves out the top-level keys whose value is None."""
    if isinstance(body, Mapping):
        body = {key: value for key, value in body.items() if value is not None}
    return json.dumps(body, separators=(",", ":"), ensure_ascii=ascii_only, default=_plain).encode()


def decode(text: bytes) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        raise FarmError(f"the answer is not a farm's: {text[:100]!r}; check ROLLFARM_URL") from None


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):  # NumPy's and PyTorch's arrays and scalars
        return value.tolist()
    if hasattr(value, "isoformat"):
        return value.isoformat()
    raise TypeError(f"a {type(value).__name__} cannot be sent to a farm; give text, numbers, lists and mappings")


def _parse_url(text: str) -> str:
    try:
        url = httpx.URL(text if "://" in text else f"http://{text}")
    except httpx.InvalidURL as error:
        raise ValueError(f"the farm's URL is not valid: {error}") from None
    if url.scheme not in ("http", "https") or not url.host or url.userinfo or url.query:
        raise ValueError("a farm's URL is like https://farm.example.org:7433, with no password and no query")
    return str(url).rstrip("/")


def _proxy_for(url: httpx.URL) -> str | None:
    try:
        local = ipaddress.ip_address(url.host).is_loopback
    except ValueError:
        local = url.host == "localhost"
    proxy = None if local or urllib.request.proxy_bypass(url.host) else urllib.request.getproxies().get(url.scheme)
    return proxy if not proxy or "://" in proxy else f"http://{proxy}"


def _refusal(reply: httpx.Response) -> FarmError:
    try:
        problem = dict(reply.json())
    except (ValueError, TypeError):
        problem = {"detail": f"{reply.url.host} answered {reply.status_code} {reply.reason_phrase}: {reply.text[:200]}"}
    error = from_problem(reply.status_code, problem)
    if reply.status_code not in (408, 429, 502, 503, 504):
        return error
    failure = Interrupted(str(error), error.status, error.kind)
    failure.unsent = error.status == 429 or error.kind == "no_room"
    failure.retry_after = _seconds(reply.headers.get("Retry-After", "0"))
    return failure


def _seconds(retry_after: str) -> float:
    if retry_after.isascii() and retry_after.isdigit():
        return float(retry_after)
    try:
        return max(0.0, email.utils.parsedate_to_datetime(retry_after).timestamp() - time.time())
    except ValueError:
        return 0.0
