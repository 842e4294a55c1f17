"""Starts the program that the wheel carries."""

import os
import sys
from pathlib import Path


def main() -> None:
    program = Path(__file__).parent / "native" / "bin" / "optbench"
    os.execv(program, [str(program), *sys.argv[1:]])
