"""File names that are not valid UTF-8. They are decoded as Latin-1, since databases and tables store only text."""

import os
from contextlib import suppress


def decode_path(path: str) -> str:
    """Return a file system path as valid Unicode. `resolve_disk_path` is the inverse."""
    return path if path.isascii() else "/".join(map(_decode_name, path.split("/")))


def _decode_name(name: str) -> str:
    encoded = os.fsencode(name)
    try:
        return encoded.decode()
    except UnicodeDecodeError:
        return encoded.decode("latin-1")


def resolve_disk_path(location: str) -> str:
    """Return the file system path of a local location."""
    if location.isascii() or os.path.lexists(location):
        return location
    directory, name = os.path.split(location)
    directory = resolve_disk_path(directory)
    with suppress(UnicodeEncodeError):
        latin1_path = os.path.join(directory, os.fsdecode(name.encode("latin-1")))
        if not os.path.lexists(os.path.join(directory, name)) and os.path.lexists(latin1_path):
            return latin1_path
    return os.path.join(directory, name)
