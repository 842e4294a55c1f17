"""How a trace or a checkpoint's index declares the formats of bitsandbytes and torchao."""

from typing import Any

import torch
from torch import Tensor

BITSANDBYTES_BLOCK = 256
# Its CPU kernel looks codes up in a table of 65,536 values from -1 to 1. Its CUDA kernel searches,
# and then moves a first moment off zero by one code, to keep its sign.
BITSANDBYTES_RESOLUTIONS = {"cpu": 2 / 65535, "cuda": 5.5e-7}
TORCHAO_LEAST_SCALE = 1e-12


def codebook(codes: Tensor, block: int, **more: Any) -> dict[str, Any]:
    return {"dtype": "codebook", "codes": codes.tolist(), "block": block, **more}


def minifloat_codes(dtype: torch.dtype) -> Tensor:
    """The finite values of an 8-bit float, as a table whose largest entry is 1."""
    every = torch.arange(256, dtype=torch.uint8).view(dtype).float()
    finite = every[every.isfinite()]
    return finite / finite.max()
