"""The options that losses.py and errors.py share."""

import argparse
from pathlib import Path

from tasks import TASKS
from variants import STEPS, VARIANTS


def parser_for(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("results", type=Path, help="the tables' folder; rows that exist are kept")
    parser.add_argument("--build", type=Path, default=Path("build"))
    parser.add_argument("--task", choices=TASKS, default="gpt")
    parser.add_argument("--beta2", type=float, nargs="+", choices=STEPS, default=list(STEPS))
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    parser.add_argument("--steps", type=int, help="in place of the study's own, for a quick try")
    return parser
