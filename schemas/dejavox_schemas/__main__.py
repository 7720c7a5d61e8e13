"""Write the JSON Schemas and the OpenAPI file: `python -m dejavox_schemas FOLDER`."""

import sys
from pathlib import Path

import msgspec
import orjson

from dejavox_schemas import openapi
from dejavox_schemas.ocsf import DetectionFinding
from dejavox_schemas.public import DeadLetter, Dismissal, Query, Verdict

_RECORDS = {
    "query": Query,
    "verdict": Verdict,
    "dead-letter": DeadLetter,
    "dismissal": Dismissal,
    "alert": DetectionFinding,
}


def export(folder: Path) -> None:
    for name, record in _RECORDS.items():
        schema = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
        _write(folder / f"{name}.schema.json", schema | msgspec.json.schema(record))
    _write(folder / "openapi.json", openapi.document())


def _write(path: Path, document: object) -> None:
    path.write_bytes(orjson.dumps(document, option=orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE))


if __name__ == "__main__":
    export(Path(sys.argv[1]))
