"""Finds a model's weights in a file, a folder or a repository on the Hugging Face hub."""

import hashlib
import re
from pathlib import Path

from dejavox.errors import DejavoxError

_ON_HUB = re.compile(r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(?:/(?P<file>.+))?")


def find(source: str, pattern: str) -> Path:
    """Locate a weights file, downloading it from the Hugging Face hub if necessary.

    `source` is FILE, FOLDER, OWNER/REPO or OWNER/REPO/FILE. A local path takes precedence.
    """
    path = Path(source).expanduser()
    if path.is_file():
        return path
    folder = path
    if not path.is_dir():
        named = _ON_HUB.fullmatch(source)
        # A mistyped local path must not fetch a stranger's repository of that name.
        if not named or Path(path.parts[0]).is_dir() or named["repo"].endswith(".onnx"):
            raise DejavoxError(f"{source} does not exist.")
        pattern = named["file"] or pattern
        folder = _download(named["repo"], pattern)
    found = sorted(folder.rglob(pattern))
    if len(found) != 1:
        raise DejavoxError(f"{source} holds {len(found)} files named {pattern}. Name one file.")
    return found[0]


def digest(*files: Path) -> str:
    whole = hashlib.sha256()
    for file in files:
        with file.open("rb") as stream:
            whole.update(hashlib.file_digest(stream, "sha256").digest())
    return whole.hexdigest()[:16]


def _download(repo: str, pattern: str) -> Path:
    import huggingface_hub

    try:
        return Path(huggingface_hub.snapshot_download(repo, allow_patterns=[pattern]))
    except (OSError, ValueError) as error:
        raise DejavoxError(
            f"{repo} is not a local path, and the Hugging Face hub did not give it "
            f"({type(error).__name__}). Download the model, and name its folder instead."
        ) from None
