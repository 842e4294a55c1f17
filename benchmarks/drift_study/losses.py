"""Trains the language model with each variant and seed, and records the final held-out loss.

    python benchmarks/drift_study/losses.py study/ --seeds 0 1 2
    python benchmarks/drift_study/errors.py study/
    python benchmarks/drift_study/summary.py study/

The library's CPU kernels take every step. The forward and backward passes are always in fp32, on
the weights as they are stored. tasks.py has the model and the schedule, and variants.py the flags.

The scripts need PyTorch, NumPy, Debian's bible-kjv and a build with the tests in build/. A run of
5,000 steps takes about 30 s on one core of an AMD EPYC.
"""

import itertools

import tables
import torch
from options import parser_for
from tasks import TASKS
from training import Training
from variants import STEPS, VARIANTS


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    options = parser.parse_args()
    options.results.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    task, table = TASKS[options.task](), options.results / tables.LOSSES
    for seed, beta2, name in itertools.product(options.seeds, options.beta2, options.variants):
        steps = options.steps or STEPS[beta2]
        key = {"task": options.task, "beta2": beta2, "steps": steps, "variant": name, "seed": seed}
        if not tables.has(table, key):
            loss = Training(options.build, task, VARIANTS[name], beta2, seed).final_loss(steps)
            tables.append(table, key | {"held_out_loss": f"{loss:.6f}"})
            print(*key.values(), f"{loss:.6f}", sep="\t", flush=True)


if __name__ == "__main__":
    main()
