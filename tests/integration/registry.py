"""As much of a schema registry as a reader of Avro records needs, on loopback."""

import base64
import io
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import fastavro
import orjson


class Registry:
    USER, PASSWORD = "reader", "the registry's password"

    def __init__(self):
        self.schemas = {}
        self.outage = None
        """The status and body that a proxy answers with, in the registry's place."""
        registry = self
        credentials = base64.b64encode(f"{self.USER}:{self.PASSWORD}".encode()).decode()

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                schema = registry.schemas.get(self.path.partition("?")[0])
                status, body = 200, {"schema": orjson.dumps(schema).decode()}
                if self.headers["Authorization"] != f"Basic {credentials}":
                    status, body = 401, {"error_code": 40101, "message": "Unauthorized"}
                elif schema is None:
                    status, body = 404, {"error_code": 40403, "message": "Schema not found"}
                status, text = registry.outage or (status, orjson.dumps(body))
                self.send_response(status)
                self.end_headers()
                self.wfile.write(text)

            def log_message(self, *arguments):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        self.settings = {
            "envelope": "avro",
            "registry": f"http://127.0.0.1:{self._server.server_port}",
            "registry_user": self.USER,
            "registry_password": self.PASSWORD,
        }

    def encode(self, schema, value):
        number = len(self.schemas) + 1
        self.schemas[f"/schemas/ids/{number}"] = schema
        file = io.BytesIO()
        fastavro.schemaless_writer(file, schema, value)
        return b"\0" + number.to_bytes(4) + file.getvalue()

    def close(self):
        self._server.shutdown()
        self._server.server_close()
