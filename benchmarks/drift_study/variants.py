"""What the study varies: the formats, and the controls that their effects are compared with."""

from dataclasses import dataclass

# The steps for each beta2: ten horizons of 0.95, and one of 0.999.
STEPS = {0.95: 1000, 0.999: 5000}


@dataclass(frozen=True)
class Variant:
    flags: str = "--params-dtype fp32"  # format flags of `optbench run`
    lr_factor: float = 1.0
    is_nudged: bool = False  # every first weight is one ulp larger


def _moments(flags: str) -> Variant:
    return Variant(f"--params-dtype fp32 {flags}")


def _bf16_weights(master: str) -> Variant:
    return Variant(f"--params-dtype bf16 --main-params-dtype {master}")


BASELINE = "fp32"
CONTROLS = {
    BASELINE: Variant(),
    "one ulp": Variant(is_nudged=True),
    "lr x 0.8": Variant(lr_factor=0.8),
    "lr x 1.25": Variant(lr_factor=1.25),
}
FORMATS = {
    "bf16 moments": _moments("--moment-dtype bf16"),
    "bf16 moments, stochastic": _moments("--moment-dtype bf16 --rounding stochastic"),
    "fp16 moments per tensor": _moments("--moment-dtype fp16"),
    "FP8 m per tensor": _moments("--exp-avg-dtype fp8"),
    "FP8 m, blocks of 128": _moments("--exp-avg-dtype fp8 --state-block 128"),
    "FP8 moments, blocks of 32": _moments("--moment-dtype fp8 --state-block 32"),
    "FP8 moments, blocks of 256": _moments("--moment-dtype fp8 --state-block 256"),
    "FP8 moments per tensor": _moments("--moment-dtype fp8"),
    "8-bit codebook": _moments("--moment-dtype 8bit"),
    "bf16 weights": _bf16_weights("none"),
    "bf16 weights, stochastic": _bf16_weights("none --rounding stochastic"),
    "bf16 weights, Kahan": _bf16_weights("kahan"),
}
VARIANTS = CONTROLS | FORMATS
