"""The update error of bf16 weights under the library's Kahan compensation and under optimi's.

Both take the same bf16 gradients and keep bf16 moments. Each weight is read with its compensation,
and compared with PyTorch's AdamW in float64. Usage: kahan_drift.py OPTBENCH

A remainder master loses nothing, so its error is that of the moments alone. results/kahan-drift.csv
has the errors beside optimi 0.3.3.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import optimi
import torch
from safetensors.torch import load_file

STEPS = 1000
BETAS = (0.9, 0.95)
Step = dict[str, torch.Tensor]


def library_steps(program: str, master: str, lr: float, decay: float) -> list[Step]:
    flags = (
        f"run --model 32x32 --steps {STEPS} --lr {lr} --weight-decay {decay} --clip-grad 0 "
        f"--adam-beta2 {BETAS[1]} --main-params-dtype {master} --main-grads-dtype bf16 "
        "--moment-dtype bf16 --checks reference --backend cpu --threads 1 --trace"
    )
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([program, *flags.split(), f"{folder}/t"], check=True, capture_output=True)
        return [
            {name.rpartition("/")[0]: array.clone() for name, array in load_file(path).items()}
            for path in sorted(Path(folder).glob("t/**/step-*.safetensors"))
        ]


def errors(program: str, lr: float, decay: float) -> dict[str, float]:
    ends = {}
    for master in ("none", "remainder", "kahan"):
        steps = library_steps(program, master, lr, decay)
        ends[master] = steps[-1].get("after/master", steps[-1]["after/param"])
    start = steps[0]["before/param"]
    exact, theirs = torch.nn.Parameter(start.double()), torch.nn.Parameter(start.clone())
    reference = torch.optim.AdamW([exact], lr, BETAS, eps=1e-8, weight_decay=decay)
    peer = optimi.AdamW([theirs], lr, BETAS, eps=1e-8, weight_decay=decay, kahan_sum=True)
    for step in steps:
        exact.grad, theirs.grad = step["grad"].double(), step["grad"].clone()
        reference.step()
        peer.step()
    ends["optimi"] = theirs.double() + peer.state[theirs]["kahan_comp"].double()
    update = (exact - start.double()).norm()
    return {name: ((end.double() - exact).norm() / update).item() for name, end in ends.items()}


def main() -> None:
    print("| lr | weight decay | no master | remainder | kahan | optimi |")
    print("|---|---|---|---|---|---|")
    for lr, decay in ((3e-4, 0), (3e-4, 0.1), (1e-5, 0), (1e-5, 0.1), (1e-6, 0)):
        row = " | ".join(f"{error:.2g}" for error in errors(sys.argv[1], lr, decay).values())
        print(f"| {lr:g} | {decay:g} | {row} |")


if __name__ == "__main__":
    main()
