"""Reading users' JSON files, with errors that name the file and the key."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")


class Node:
    """A JSON object that knows its dotted key, for error messages. A missing one is empty."""

    def __init__(self, value: object, key: str = "") -> None:
        if value is not None and not isinstance(value, Mapping):
            raise ValueError(f"{key or 'the top level'} must be a JSON object; got {value!r:.60}")
        self.fields: Mapping[str, Any] = value or {}
        self.key = key

    def child(self, name: str) -> "Node":
        return Node(self.fields.get(name), self._key_of(name))

    def required(self, name: str) -> Any:
        if name not in self.fields:
            raise ValueError(f"{self._key_of(name)} is missing")
        return self.fields[name]

    def _key_of(self, name: str) -> str:
        return f"{self.key}.{name}" if self.key else name


def read_json(file: Path, subject: str, parse: Callable[[Node], T]) -> T:
    """`subject` is what the file should hold, for the error if it cannot be read."""
    try:
        document = json.loads(file.read_bytes())  # given bytes, json detects a BOM and UTF-16
    except (OSError, ValueError) as error:
        raise ValueError(f"{file}: cannot read {subject} from it as JSON: {error}") from error
    return parse_json(document, str(file), parse)


def parse_json(document: object, source: str, parse: Callable[[Node], T]) -> T:
    try:
        return parse(Node(document))
    except ValueError as error:
        raise ValueError(f"{source}: {error}") from None
