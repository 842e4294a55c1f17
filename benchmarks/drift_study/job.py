"""Trains one of the study's models with PyTorch's fp32 AdamW, as an ordinary job would.

It leaves checkpoints from the middle and the end in FOLDER, and with --gradients a trace of every
step in FOLDER/full. Run it under `optbench watch` to get a default trace of the same job.
"""

import argparse
from pathlib import Path
from typing import Any

import torch
from gradient_trace import GradientTrace
from tasks import MAX_NORM, TASKS, WEIGHT_DECAY, lr_factor


def groups_of(model: Any) -> list[dict[str, Any]]:
    named = list(model.named_parameters())
    return [
        {"params": [item for item in named if item[1].dim() > 1], "weight_decay": WEIGHT_DECAY},
        {"params": [item for item in named if item[1].dim() == 1], "weight_decay": 0.0},
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--beta2", type=float, default=0.999)
    parser.add_argument("--steps", type=int, default=5000, help="the length of the schedule")
    parser.add_argument("--stop", type=int, help="ends the job early, after this many steps")
    parser.add_argument("--gradients", action="store_true")
    options = parser.parse_args()
    last = options.stop or options.steps
    options.folder.mkdir(parents=True, exist_ok=True)

    torch.set_num_threads(1)
    task = TASKS[options.task]()
    torch.manual_seed(0)
    model, draws = task.model(), torch.Generator().manual_seed(0)
    optimizer = torch.optim.AdamW(groups_of(model), task.lr, (0.9, options.beta2), fused=True)
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda done: lr_factor(done, options.steps)
    )
    trace = None
    if options.gradients:
        weights = dict(model.named_parameters())
        trace = GradientTrace(options.folder / "full", weights, task.trace_stride)
    for step in range(1, last + 1):
        optimizer.zero_grad()
        task.loss(model, draws).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)
        if trace:
            trace.write(optimizer.param_groups)
        optimizer.step()
        scheduler.step()
        if step in (last // 2, last):
            parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
            states = {name: part.state_dict() for name, part in parts.items()}
            torch.save(states | {"step": step}, options.folder / f"checkpoint-{step}.pt")
            print(f"step {step}: held-out loss {task.held_out_loss(model):.4f}", flush=True)


if __name__ == "__main__":
    main()
