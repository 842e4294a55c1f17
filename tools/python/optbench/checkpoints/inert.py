"""Stand-ins for whatever a pickle names. They keep what they are given, and do nothing with it."""

import contextlib
import functools
import pickle
import resource
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any


class Inert:
    """An object that a pickle would have built, or the result of a call that it would have made."""

    name = ""  # of the class or function, with its module
    args: tuple[Any, ...] = ()
    state: Any = None
    entries: dict[Any, Any] | None = None  # of a dict's subclass
    members: list[Any] | None = None  # of a list's or a set's subclass

    def __new__(cls, *args: Any, **_keywords: Any) -> "Inert":
        made = super().__new__(cls)
        made.args = args
        return made

    def __call__(self, *args: Any) -> "Inert":
        return Inert(*args)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        if self.entries is None:
            self.entries = {}
        self.entries[key] = value

    def append(self, value: Any) -> None:
        if self.members is None:
            self.members = []
        self.members.append(value)

    add = append

    @property
    def fields(self) -> dict[str, Any]:
        """The attributes that the object would have had."""
        # A class with __slots__ is pickled as a pair of dicts, either of which may be None.
        parts = self.state if isinstance(self.state, tuple) else (self.state,)
        found = [part for part in parts if isinstance(part, dict)]
        return found[0] if len(found) == 1 else {k: v for part in found for k, v in part.items()}


@functools.cache
def stand_in(name: str) -> type[Inert]:
    return type("StandIn", (Inert,), {"name": name})


def name_of(value: Any) -> str:
    """The global that a stand-in or its instance stands for."""
    kind = value if isinstance(value, type) else type(value)
    return kind.name if issubclass(kind, Inert) else ""


def fields_of(value: Any) -> dict[str, Any]:
    """The attributes of an object, or the entries of a dict."""
    return value.fields if isinstance(value, Inert) else value if isinstance(value, dict) else {}


class _Unpickler(pickle.Unpickler):
    """It imports nothing, and no real class or function is within a pickle's reach."""

    def find_class(self, module: str, name: str) -> Any:
        return stand_in(f"{module}.{name}")

    def persistent_load(self, pid: Any) -> Any:
        return stand_in("persistent id")(*pid)


@contextlib.contextmanager
def bounded_memory(pickle_bytes: int) -> Iterator[None]:
    """One wrong byte can make an unpickler ask for gigabytes, and fill them."""
    before = resource.getrlimit(resource.RLIMIT_AS)
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    limits = [limit for limit in before if limit != resource.RLIM_INFINITY]
    wanted = used + 2**28 + 200 * pickle_bytes
    resource.setrlimit(resource.RLIMIT_AS, (min([wanted, *limits]), before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


def unpickle(stream: IO[bytes], most_bytes: int) -> Any:
    """Raises EOFError for a pickle that is cut short, and ValueError for any other fault."""
    try:
        with bounded_memory(most_bytes):
            return _Unpickler(stream, encoding="latin1").load()
    except Exception as error:
        if isinstance(error, EOFError) or "truncated" in str(error):
            raise EOFError from None
        raise ValueError(f"{type(error).__name__}: {error}") from None
