"""The paths that `[fields]` and `[filter]` use to name a part of a record."""

from typing import Any


def steps_of(path: str) -> list[str]:
    """`body.user.id`, `key` or `header.x.y`, whose name is `x.y`. A bare path is in the body."""
    root, _, rest = path.partition(".")
    if root in ("header", "ce"):
        return [root, rest]
    return path.split(".") if root in ("body", "key") else ["body", *path.split(".")]


def follow(value: Any, steps: list[str]) -> Any:
    for step in steps:
        value = child(value, step)
    return value


def obstacle(value: Any, steps: list[str]) -> Any:
    """The value at which a path stops short because it is of another shape, if there is one."""
    for step in steps:
        if not isinstance(value, dict) and not (isinstance(value, list) and step.isdecimal()):
            return value
        value = child(value, step)
    return None


def child(parent: Any, name: str) -> Any:
    """By name in any letter case, or by index."""
    if isinstance(parent, list):
        return parent[int(name)] if name.isdecimal() and int(name) < len(parent) else None
    if not isinstance(parent, dict):
        return None
    if name in parent:
        return parent[name]
    return next((value for key, value in parent.items() if key.lower() == name.lower()), None)
