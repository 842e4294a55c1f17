"""Finds the code that this process has loaded, so that `--resume` can tell when it has changed."""

import contextlib
import importlib.util
import inspect
import os
import sys
from pathlib import Path
from typing import Any

PACKAGE_FOLDERS = {"site-packages", "dist-packages"}
SOURCE_ENDINGS = (".py", ".pyc", ".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp")
STANDARD_LIBRARY = Path(os.__file__).parent
OWN_PACKAGE = Path(__file__).parents[1]


def _mapped_libraries() -> set[str]:
    lines = os.fsdecode(Path("/proc/self/maps").read_bytes()).splitlines()
    mappings = (line.split(maxsplit=5) for line in lines)
    return {fields[5] for fields in mappings if "x" in fields[1] and len(fields) == 6}


def _place_of(file: Path) -> Path | None:
    """An installed package's folder stands for its thousands of files.

    The interpreter stands for the standard library, and the run's key covers optbench's own code.
    """
    for depth, part in enumerate(file.parts):
        if part in PACKAGE_FOLDERS:
            return Path(*file.parts[: depth + 2])
    is_covered = file.is_relative_to(STANDARD_LIBRARY) or file.is_relative_to(OWN_PACKAGE)
    return None if is_covered else file


class LoadedCode:
    def __init__(self) -> None:
        self.module_count = 0
        self.modules: set[str] = set()
        self.files = _mapped_libraries()  # those that have been dealt with
        self.waiting = {sys.executable}
        self.places: set[Path | None] = {None}
        self.watches_reads = False

    def watch_reads(self) -> None:
        """Also finds sources that are run or compiled without an import.

        The hook cannot be removed, and slows calls as common as `id`, so a timed process has none.
        """
        if not self.watches_reads:
            self.watches_reads = True
            sys.addaudithook(self._on_event)

    def _on_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event != "open" or isinstance(arguments[0], int):
            return
        file = os.fsdecode(arguments[0])
        if file.endswith(SOURCE_ENDINGS):
            with contextlib.suppress(ValueError):
                file = importlib.util.source_from_cache(file)
            self.waiting.add(os.path.abspath(file))

    def _look(self) -> None:
        modules = dict(sys.modules)
        self.module_count = len(modules)
        for name in modules.keys() - self.modules:
            # A lazy module would import itself to answer an ordinary getattr.
            file = inspect.getattr_static(modules[name], "__file__", None)
            if isinstance(file, str):
                self.waiting.add(os.path.abspath(file))
        self.modules.update(modules)
        self.waiting.update(_mapped_libraries())

    def new_places(self, is_thorough: bool) -> list[str]:
        """The files and packages that no earlier call gave. It is cheap unless it is thorough."""
        if is_thorough or len(sys.modules) != self.module_count:
            self._look()
        files, self.waiting = self.waiting - self.files, set()
        self.files |= files
        places = {_place_of(Path(file)) for file in files} - self.places
        self.places |= places
        return [str(place) for place in places if place and os.path.exists(place)]
