"""What `optbench watch` starts in each process of a job, once that has imported PyTorch."""

import functools
import json
import os
from pathlib import Path

from optbench import torch_clipping
from optbench.attach.finder import Finder
from optbench.observer import Options


@functools.cache
def begin() -> None:
    asked = json.loads(os.environ["OPTBENCH_WATCH"])
    # Now, since the job may import the clipping functions by name.
    torch_clipping.patch()
    options = Options(steps=asked["steps"], variants=asked["variants"], watch=asked["id"])
    if asked.get("matrix_elements") is not None:
        options.matrix_elements = asked["matrix_elements"]
    Finder(Path(asked["folder"]), options)
