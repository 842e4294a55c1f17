"""Attaches the recorder in every Python process that `optbench watch` starts.

The command puts this folder first on PYTHONPATH, so Python runs this file at start-up. That may be
any Python 3 that the job calls: the syntax here is that of 3.4, and until torch is imported nothing
is loaded that Python has not loaded already.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

_HERE = os.path.dirname(os.path.abspath(__file__))
_PACKAGE = os.path.dirname(_HERE)
_OLDEST_PYTHON = (3, 10)


def _leave_no_verdict(reason: str) -> None:
    """Writes a log that holds only an error, which is a case with no verdict. The first process of
    a watch to do so gives the reason."""
    import json

    watch = json.loads(os.environ["OPTBENCH_WATCH"])
    folder = os.path.join(watch["folder"], "unrecorded-" + str(watch["id"]))
    os.makedirs(folder, exist_ok=True)
    head = {"format": "optbench-log", "version": 1, "first_step": 1, "watch": watch["id"]}
    error = {"event": "error", "text": reason.encode("utf-8", "replace").decode()}
    with open(os.path.join(folder, "log-001.jsonl"), "x") as log:
        log.write(json.dumps(head) + "\n" + json.dumps(error) + "\n")


def _begin() -> None:
    import contextlib

    if sys.version_info < _OLDEST_PYTHON:
        version = ".".join(map(str, sys.version_info[:2]))
        reason = "it needs Python 3.10 or later, and " + sys.executable + " is " + version
    else:
        try:
            from optbench import watching

            watching.begin()
            return
        except Exception as error:
            reason = "it could not start: " + type(error).__name__ + ": " + str(error)
    # Neither a closed stream nor a full disk may end the job.
    with contextlib.suppress(Exception):
        sys.stderr.write("optbench: the recorder is off in this process: " + reason + "\n")
    with contextlib.suppress(Exception):
        _leave_no_verdict(reason)


class _ReportingLoader:
    """Stands in for a module's loader until the module runs, and tells the finder when it has."""

    def __init__(self, spec: "ModuleSpec", loader: "Any", finder: "_Finder") -> None:
        self._spec = spec
        self._loader = loader
        self._finder = finder

    def __getattr__(self, name: str) -> "Any":
        return getattr(self._loader, name)

    def exec_module(self, module: "ModuleType") -> None:
        self._spec.loader = module.__loader__ = self._loader
        self._finder.imports_under_way += 1
        try:
            self._loader.exec_module(module)
        finally:
            self._finder.imports_under_way -= 1
        self._finder.begin_if_ready()


class _Finder:
    """Finds the package that this file is in as `optbench`, and notices the import of torch."""

    def __init__(self) -> None:
        self.has_begun = False
        self.is_asking_others = False
        # Of torch, and of optbench's modules. If one of those is what imports torch, the recorder
        # cannot be imported until that one is whole.
        self.imports_under_way = 0

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        spec = None
        if name == "optbench":
            from importlib.util import spec_from_file_location

            spec = spec_from_file_location(name, os.path.join(_PACKAGE, "__init__.py"))
        elif (name == "torch" or name.startswith("optbench.")) and not self.has_begun:
            spec = self._ask_others(name, path, target)
        if spec is not None and not self.has_begun and hasattr(spec.loader, "exec_module"):
            spec.loader = _ReportingLoader(spec, spec.loader, self)  # type: ignore[assignment]
        return spec

    def _ask_others(self, name: str, path: "Any", target: "Any") -> "ModuleSpec | None":
        # Another import hook may ask all finders in its turn, this one included.
        if self.is_asking_others:
            return None
        self.is_asking_others = True
        try:
            finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
            return next(filter(None, (f.find_spec(name, path, target) for f in finders)), None)
        finally:
            self.is_asking_others = False

    def begin_if_ready(self) -> None:
        if not self.has_begun and not self.imports_under_way and "torch" in sys.modules:
            self.has_begun = True
            _begin()


def _start() -> None:
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
    sys.path_importer_cache.pop(_HERE, None)
    if "OPTBENCH_WATCH" in os.environ:
        finder = _Finder()
        sys.meta_path.insert(0, finder)
        # A .pth file may have imported torch already.
        finder.begin_if_ready()
    # The user's own sitecustomize takes this one's place. If there is none, or if it fails, Python
    # gets the very exception that it would have got with no watch.
    del sys.modules["sitecustomize"]
    __import__("sitecustomize")


_start()
