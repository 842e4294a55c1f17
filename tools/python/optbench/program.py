"""Finds the `optbench` program, and starts the one that the wheel carries."""

import os
import shutil
import signal
import sys
from pathlib import Path


def _beside_package() -> Path | None:
    """The wheel has the program inside the package. A build, an installation and the tarball have
    the package in lib/python, and the program in bin."""
    package = Path(__file__).absolute().parent
    places = [package / "native"]
    if package.parts[-3:-1] == ("lib", "python"):
        places.append(package.parents[2])
    programs = (place / "bin" / "optbench" for place in places)
    return next((program for program in programs if program.is_file()), None)


def find_program() -> str:
    program = os.environ.get("OPTBENCH") or _beside_package() or shutil.which("optbench")
    if program is None:
        raise FileNotFoundError(
            "the optbench program is not beside this package or on PATH; name it in OPTBENCH"
        )
    return str(program)


def main() -> None:
    # Not find_program: OPTBENCH and PATH may lead back to this very function.
    program = _beside_package()
    if program is None:
        sys.exit("optbench: this package has only the recorder, and not the program")
    # Python ignores these signals as it starts. The program would inherit that, and so would a
    # watched job, whose pipelines would then not end when their reader does.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execv(program, [str(program), *sys.argv[1:]])
