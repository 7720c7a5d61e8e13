"""The paths that `[fields]` and `[filter]` use to name a part of a record."""

from typing import Any


def steps_of(path: str) -> list[str]:
    """Split a path such as `body.user.id`, `key` or `header.x.y` into its steps.

    A header's name is one step, here `x.y`. A path with no root is in the body.
    """
    root, _, rest = path.partition(".")
    if root in ("header", "ce"):
        return [root, rest]
    return path.split(".") if root in ("body", "key") else ["body", *path.split(".")]


def follow(value: Any, steps: list[str]) -> Any:
    for step in steps:
        value = child(value, step)
    return value


def obstacle(value: Any, steps: list[str]) -> Any:
    """Return the value that blocks a path because it has the wrong type, or None."""
    for step in steps:
        if not isinstance(value, dict) and not (isinstance(value, list) and step.isdecimal()):
            return value
        value = child(value, step)
    return None


def child(parent: Any, name: str) -> Any:
    """Look up a dict's item by name, in any letter case, or a list's item by index."""
    if isinstance(parent, list):
        return parent[int(name)] if name.isdecimal() and int(name) < len(parent) else None
    if not isinstance(parent, dict):
        return None
    if name in parent:
        return parent[name]
    return next((value for key, value in parent.items() if key.lower() == name.lower()), None)
