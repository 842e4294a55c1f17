"""Answers the C++ program, a line of JSON at a time.

{} is answered with {} if this Python has the packages, and {"config": C} with the description of
C's model. Either may be answered with {"refused": sentence}.
"""

import json
import os
import resource
import socket
import sys
from importlib.util import find_spec
from typing import Any

SOCKET = 3
# Without a limit, a mistyped count of layers would take all of the host's memory.
_MOST_BYTES = 8 << 30


def _answer(request: dict[str, Any]) -> dict[str, Any]:
    if missing := [name for name in ("torch", "transformers") if find_spec(name) is None]:
        return {
            "refused": f"{sys.executable} lacks {' and '.join(missing)}: run `pip install"
            f" {' '.join(missing)}`, or name another Python with --subject-python"
        }
    if not request:
        return {}
    from optbench.models.building import NotBuiltError
    from optbench.models.description import describe

    try:
        return describe(request["config"])
    except NotBuiltError as error:
        return {"refused": str(error)}


def serve() -> None:
    os.environ["OMP_NUM_THREADS"] = "1"
    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    if soft == resource.RLIM_INFINITY:
        resource.setrlimit(resource.RLIMIT_DATA, (_MOST_BYTES, hard))
    with socket.socket(fileno=SOCKET) as channel, channel.makefile("rb") as requests:
        for line in requests:
            text = json.dumps(_answer(json.loads(line)), ensure_ascii=False)
            channel.sendall(text.encode(errors="replace") + b"\n")
    # Tearing PyTorch down takes half a second, and nothing is left to save.
    os._exit(0)
