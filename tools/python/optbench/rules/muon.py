"""Muon."""

from typing import Any

CLASSES: dict[tuple[str, str], Any] = {}
SUBJECTS: dict[str, Any] = {}
