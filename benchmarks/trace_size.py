"""The bytes that one rank writes for a model of Llama 3 8B's 291 tensors, with the default steps.

The tensors are cut to 32,768 elements. That is more than any of them is sampled, so the files are
as large as the whole model's, and as those of a rank that has a shard of every tensor.
"""

import tempfile
from pathlib import Path

import optbench
import torch
from optbench.step_choice import SAVES_FOLLOWED, StepChoice

STEPS, SAVES, PASSES = 100_000, 100, 8
MATRICES = [f"self_attn.{kind}_proj" for kind in "qkvo"] + [
    f"mlp.{kind}_proj" for kind in ("gate", "up", "down")
]
NORMS = ["input_layernorm", "post_attention_layernorm"]


def main() -> None:
    lengths = {"model.embed_tokens": 32768, "model.norm": 4096, "lm_head": 32768} | {
        f"model.layers.{layer}.{name}": 4096 if name in NORMS else 32768
        for layer in range(32)
        for name in MATRICES + NORMS
    }
    params = {f"{name}.weight": torch.randn(n, requires_grad=True) for name, n in lengths.items()}
    optimizer = torch.optim.AdamW(params.values())
    with tempfile.TemporaryDirectory() as name, optbench.record(optimizer, params, name):
        for _ in range(5):
            optimizer.zero_grad()
            for _ in range(PASSES):
                torch.stack([p @ torch.randn_like(p) for p in params.values()]).sum().backward()
            torch.nn.utils.clip_grad_norm_(params.values(), 1.0)
            optimizer.step()
        optimizer.state_dict()
        full, small, state = (
            sum(path.stat().st_size for path in Path(name).glob(pattern)) / 2**20
            for pattern in ("*-000003.safetensors", "*-000005.safetensors", "state-*-save.*")
        )
    later = sum(map(StepChoice(None).includes, range(4, STEPS + 1))) + SAVES_FOLLOWED
    # A line of the log has the step and one lr.
    log = STEPS * len('{"step": 100000, "lr": [0.00012345678901234567]}\n') / 2**20
    print(f"{full:.1f} MiB for each of steps 1 to 3, {small:.2f} later, {state:.2f} for a save")
    total = 3 * full + later * small + (SAVES + 2) * state + log
    print(f"{total:.0f} MiB for {STEPS:,} steps ({later + 3} recorded) with {SAVES} saves")


if __name__ == "__main__":
    main()
