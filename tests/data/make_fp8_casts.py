"""Writes fp8-casts.safetensors: one matrix under each recipe, rounded by ml_dtypes."""

import sys

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

SIDE = 131
FORMATS = {"e4m3": ml_dtypes.float8_e4m3fn, "e5m2": ml_dtypes.float8_e5m2}
BLOCKS = {"tensorwise": (SIDE, SIDE), "128x128": (128, 128), "1x128": (1, 128), "mxfp8": (1, 32)}


def scale_of(recipe, amax, largest):
    if recipe == "mxfp8":
        exponent = np.ceil(np.log2(np.float64(amax * (1 / largest)))) if amax > 0 else -127
        return np.float32(2.0**-exponent)
    scale = largest / amax if amax > 0 else np.float32(1)
    return scale if recipe == "tensorwise" else np.float32(2.0 ** np.floor(np.log2(float(scale))))


def cast(matrix, recipe, dtype):
    """The codes, and the factor that decodes each block."""
    largest = np.float32(ml_dtypes.finfo(dtype).max)
    height, width = BLOCKS[recipe]
    codes = np.zeros(matrix.shape, np.uint8)
    factors = np.zeros((-(-SIDE // height), -(-SIDE // width)), np.float32)
    for row, column in np.ndindex(factors.shape):
        block = np.s_[row * height : (row + 1) * height, column * width : (column + 1) * width]
        scale = scale_of(recipe, np.abs(matrix[block]).max(), largest)
        scaled = np.clip(matrix[block] * scale, -largest, largest)
        codes[block] = scaled.astype(dtype).view(np.uint8)
        factors[row, column] = 1 / scale
    return codes, factors


def main():
    generator = np.random.default_rng(0)
    values = generator.standard_normal((SIDE, SIDE)) * generator.lognormal(-4, 2, (SIDE, SIDE))
    values[5] = 0
    narrow = values.astype(ml_dtypes.bfloat16)
    tensors = {"input": narrow}
    for recipe, name in [*((recipe, "e4m3") for recipe in BLOCKS), ("1x128", "e5m2")]:
        codes, factors = cast(narrow.astype(np.float32), recipe, FORMATS[name])
        tensors[f"{recipe}/{name}/codes"] = codes
        tensors[f"{recipe}/{name}/factors"] = factors
    for name, dtype in FORMATS.items():
        tensors[f"values/{name}"] = np.arange(256, dtype=np.uint8).view(dtype).astype(np.float32)
    save_file(tensors, sys.argv[1], {"producer": f"ml_dtypes {ml_dtypes.__version__}"})


if __name__ == "__main__":
    main()
