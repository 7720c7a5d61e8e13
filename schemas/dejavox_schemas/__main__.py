"""Write the JSON Schemas of the public records: `python -m dejavox_schemas FOLDER`."""

import sys
from pathlib import Path

import msgspec
import orjson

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
        schema |= msgspec.json.schema(record)
        text = orjson.dumps(schema, option=orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE)
        (folder / f"{name}.schema.json").write_bytes(text)


if __name__ == "__main__":
    export(Path(sys.argv[1]))
