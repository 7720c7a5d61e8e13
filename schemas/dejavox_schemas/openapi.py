"""The OpenAPI description of `dejavox serve`, made from the record types."""

from typing import Any

import msgspec

from dejavox_schemas.public import Query, Verdict

_CHECK = (
    "The body is one record, as it would be on the queries topic. `Query` is its shape under the "
    "default mapping. Under another mapping, HTTP headers stand for Kafka headers, and "
    "`Dejavox-Key` for the key. Every answer is a `Verdict`. Its `action` is `proceed` only if the "
    "query was checked and is in no finding, and is `step_up` otherwise."
)
_STATUSES = {
    "200": "The verdict. It is `unchecked` past the deadline, or if the filter left the record out",
    "202": "The record was a late result, and has been taken",
    "400": "The body is cut short or malformed",
    "401": "The token is missing or wrong",
    "403": "The server has no token, and the request came from a web page or names another host",
    "408": "The body came too slowly",
    "413": "The body is over the limit",
    "415": "The body is compressed",
    "503": "The record may not have been stored. It is safe to send it again with the same id",
}


def document() -> dict[str, Any]:
    (query, verdict), schemas = msgspec.json.schema_components(
        [Query, Verdict], ref_template="#/components/schemas/{name}"
    )
    check = {
        "operationId": "check",
        "summary": "Add a query to the history, and get its verdict",
        "description": _CHECK,
        "requestBody": {"required": True, "content": {"application/json": {"schema": query}}},
        "responses": {
            status: {"description": about, "content": {"application/json": {"schema": verdict}}}
            for status, about in _STATUSES.items()
        },
    }
    ready = {"200": "It can check queries", "503": "It cannot, for the reasons in the body"}
    return {
        "openapi": "3.1.0",
        "info": {"title": "Dejavox", "version": "1"},
        "security": [{"token": []}, {}],
        "paths": {
            "/v1/check": {"post": check},
            "/healthz": {"get": _text("health", {"200": "It is running"}) | {"security": []}},
            "/readyz": {"get": _text("readiness", ready) | {"security": []}},
            "/metrics": {"get": _text("metrics", {"200": "Metrics for Prometheus"})},
        },
        "components": {
            "schemas": schemas,
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }


def _text(name: str, statuses: dict[str, str]) -> dict[str, Any]:
    content = {"text/plain": {"schema": {"type": "string"}}}
    responses = {s: {"description": about, "content": content} for s, about in statuses.items()}
    return {"operationId": name, "responses": responses}
