"""What a job takes over from a trace that is already in its folder."""

from pathlib import Path

from optbench.adapters.adapter import Adapter
from optbench.sampling import sample
from optbench.snapshot import Tracked
from optbench.trace_file import SavedStep, bytes_of


def counts_after(path: Path, adapter: Adapter, tracked: list[Tracked]) -> dict[int, int] | None:
    """Each parameter's updates, by id, if the weights are just those that the file ends with."""
    last = SavedStep(path)
    entries = last.value("tensors", {})
    steps = last.value("steps", {})
    counts = {}
    for item in tracked:
        weights = sample(
            adapter.state(item.param)["param"], entries.get(item.name, {}).get("ranges")
        )
        if last.data(f"after/param/{item.name}") != bytes_of(weights):
            return None
        was_updated = f"grad/{item.name}" in last.header and not last.value("skipped", False)
        counts[id(item.param)] = steps.get(item.name, last.value("step", 1)) - 1 + was_updated
    return counts
