"""`optbench check` as a function, for a test to assert on. It needs no PyTorch."""

import json
import os
import subprocess
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from optbench.program import find_program

_STATUSES = {0: "PASS", 1: "FAIL", 3: "NO VERDICT"}
_BAD_INPUT = 2


@dataclass(frozen=True)
class Failure:
    case: str  # the trace's folder, and which run if it has several
    check: str
    reason: str
    cause: str  # empty if the check looks for none
    step: int | None
    tensor: str | None

    def __str__(self) -> str:
        place = "" if self.step is None else f" at step {self.step}"
        return ": ".join(filter(None, (self.check + place, self.reason, self.cause)))


def _failures_in(case: dict[str, Any]) -> list[Failure]:
    failures = []
    for result in case["checks"]:
        if result["status"] != "fail":
            continue
        place = result.get("failure", {})
        words = result.get("reason", ""), result.get("cause", "")
        failures.append(
            Failure(case["id"], result["name"], *words, place.get("step"), place.get("tensor"))
        )
        for other in result.get("also", []):
            reason, _, cause = other.partition(": ")
            failures.append(Failure(case["id"], result["name"], reason, cause, None, None))
    return failures


@dataclass(frozen=True, repr=False)
class CheckResult:
    """True only if `status` is "PASS"; it may also be "FAIL" or "NO VERDICT"."""

    status: str
    report: dict[str, Any]  # the JSON report
    text: str  # what `optbench check` printed

    def __bool__(self) -> bool:
        return self.status == "PASS"

    @property
    def failures(self) -> list[Failure]:
        return [failure for case in self.report["cases"] for failure in _failures_in(case)]

    @property
    def checked(self) -> list[str]:
        return self._of_all_cases("checked")

    @property
    def not_checked(self) -> list[str]:
        return self._of_all_cases("not_checked")

    def _of_all_cases(self, key: str) -> list[str]:
        cases = self.report["cases"]
        return list(dict.fromkeys(text for case in cases for text in case.get(key, [])))

    def __repr__(self) -> str:
        # pytest cuts out the middle of a long repr, so the causes come first and the rest is brief.
        causes = [
            f"{failure.check}: {failure.cause or failure.reason}" for failure in self.failures
        ]
        for case in self.report["cases"]:
            if case["status"] in ("skip", "error"):
                causes.append(f"{case['id']}: {case['reason']}")
        if not causes and not self:
            causes = self._of_all_cases("warnings")
        return f"<optbench {self.status}{': ' if causes else ''}{' | '.join(causes)}>"


def _repeated(flag: str, values: str | Iterable[str]) -> list[str]:
    return [f"{flag}={value}" for value in ([values] if isinstance(values, str) else values)]


def check(
    folder: str | os.PathLike[str],
    *,
    allow: str | Iterable[str] = (),
    variants: str | Iterable[str] = (),
    strict: bool = False,
) -> CheckResult:
    """Judges a recorded job or a checkpoint as `optbench check` does, and writes no file.

    `allow` and `variants` take what --allow and --variant do. Bad input, such as a folder with no
    trace, raises ValueError.
    """
    flags = _repeated("--allow", allow) + _repeated("--variant", variants) + ["--strict"] * strict
    flags.append(f"--subject-python={sys.executable}")
    done = subprocess.run(
        [find_program(), "check", "--json=-", *flags, "--", os.fspath(folder)],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        check=False,
    )
    if done.returncode == _BAD_INPUT:
        raise ValueError(done.stderr.strip())
    if done.returncode not in _STATUSES or not done.stdout:
        raise RuntimeError(f"optbench check ended with status {done.returncode}: {done.stderr}")
    return CheckResult(_STATUSES[done.returncode], json.loads(done.stdout), done.stderr)
