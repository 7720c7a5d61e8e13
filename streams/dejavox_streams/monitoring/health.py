"""Serves `/healthz`, `/readyz` and `/metrics`, and nothing else, from a separate thread."""

import socket
import threading
import time
from collections.abc import Callable
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import prometheus_client
from typing_extensions import override

from dejavox.errors import DejavoxError
from dejavox_streams.monitoring import metrics


class Health:
    # Ticks pass through Kafka at least every 10 s, so a worker this quiet is stuck, not idle.
    STALLED_AFTER_S = 60

    def __init__(self, beside: "Health | None" = None) -> None:
        """Start tracking a worker's health.

        A second worker in the process passes the first one's health as `beside`, which then reports
        the stalled stages of both.
        """
        self.ready = self.has_been_ready = self.queries_topic_is_missing = False
        self._is_stalled: dict[str, Callable[[], bool]] = beside._is_stalled if beside else {}
        self.progressed()

    def watch(self, stage: str, stalled_s: Callable[[], float], limit_s: float) -> None:
        self._is_stalled[stage] = lambda: stalled_s() > limit_s
        metrics.STALLED.labels(stage).set_function(self._is_stalled[stage])

    def progressed(self) -> None:
        self._progressed_at = time.monotonic()

    @property
    def quiet_s(self) -> float:
        return time.monotonic() - self._progressed_at

    @property
    def faults(self) -> list[str]:
        stages = list(self._is_stalled.items())
        faults = [f"The {name} stage is stalled." for name, is_stalled in stages if is_stalled()]
        faults += ["Nothing is moving through Kafka."] * (self.quiet_s > self.STALLED_AFTER_S)
        return faults + ["The queries topic is gone."] * self.queries_topic_is_missing

    def serve(self, listen: str) -> None:
        """Start the HTTP server in a daemon thread. With a port and no host, it binds loopback."""
        metrics.READY.set_function(lambda: self.ready)
        metrics.PROGRESS.set_function(lambda: time.time() - self.quiet_s)
        metrics.NO_QUERIES_TOPIC.set_function(lambda: self.queries_topic_is_missing)
        host, _, port = listen.rpartition(":")
        host, health = host.strip("[]") or "127.0.0.1", self

        class Server(ThreadingHTTPServer):
            address_family = socket.AF_INET6 if ":" in host else socket.AF_INET

        class Handler(BaseHTTPRequestHandler):
            timeout = 10

            def do_GET(self) -> None:
                status, content_type, body = health._answer(self.path.partition("?")[0])
                self.send_response(status)
                self.send_header("Content-Type", content_type)
                self.send_header("Content-Length", str(len(body)))
                self.end_headers()
                self.wfile.write(body)

            @override
            def log_message(self, format: str, *args: object) -> None:
                pass

        try:
            server = Server((host, int(port)), Handler)
        except (OSError, ValueError, OverflowError) as error:
            raise DejavoxError(f"Cannot listen on {listen}: {error}.") from None
        threading.Thread(target=server.serve_forever, daemon=True).start()

    def _answer(self, path: str) -> tuple[HTTPStatus, str, bytes]:
        if path == "/metrics":
            return HTTPStatus.OK, "text/plain; version=0.0.4", prometheus_client.generate_latest()
        if path not in ("/healthz", "/readyz"):
            return HTTPStatus.NOT_FOUND, "text/plain", b"Not Found\n"
        faults = self.faults + ["Not consuming yet."] * (path == "/readyz" and not self.ready)
        status = HTTPStatus.SERVICE_UNAVAILABLE if faults else HTTPStatus.OK
        return status, "text/plain", "\n".join([*(faults or ["OK"]), ""]).encode()
