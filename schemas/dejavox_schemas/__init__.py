"""The records that Dejavox reads and writes. `python -m dejavox_schemas` exports their schemas."""
