"""`/healthz`, `/readyz` and `/metrics`, and nothing else, served from a thread of their own."""

import socket
import threading
import time
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import prometheus_client
from typing_extensions import override

from dejavox.errors import DejavoxError
from dejavox_streams import metrics


class Health:
    # Ticks pass through Kafka at least every 10 s, so a worker this quiet is stuck, not idle.
    STALLED_AFTER_S = 60

    def __init__(self) -> None:
        self.ready = self.has_been_ready = False
        self.progressed()

    def progressed(self) -> None:
        self._progressed_at = time.monotonic()

    @property
    def quiet_s(self) -> float:
        return time.monotonic() - self._progressed_at

    @property
    def alive(self) -> bool:
        return self.quiet_s < self.STALLED_AFTER_S

    def serve(self, listen: str) -> None:
        """With a port alone, on loopback."""
        metrics.READY.set_function(lambda: self.ready)
        metrics.PROGRESS.set_function(lambda: time.time() - self.quiet_s)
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
        checks = {"/healthz": self.alive, "/readyz": self.ready and self.alive}
        status = HTTPStatus.NOT_FOUND
        if path in checks:
            status = HTTPStatus.OK if checks[path] else HTTPStatus.SERVICE_UNAVAILABLE
        return status, "text/plain", status.phrase.encode() + b"\n"
