"""A state_dict that torch.distributed.checkpoint saved, as FSDP2 jobs and torchtitan do."""

from pathlib import Path
from typing import Any

from optbench.checkpoints import lightning, torch_save
from optbench.checkpoints.dcp_folder import DcpFolder
from optbench.checkpoints.index import Index
from optbench.checkpoints.torch_file import number_in
from optbench.checkpoints.weight_files import load_file


def _with_lists(node: Any) -> Any:
    """A path has an integer only for a place in a list. DCP makes every key of a dict a string."""
    if not isinstance(node, _Node):
        return node
    if node and all(isinstance(key, int) for key in node):
        return [_with_lists(node[key]) for key in sorted(node)]
    return {key: _with_lists(value) for key, value in node.items()}


class _Node(dict[Any, Any]):
    """A container that DCP flattened, unlike a dict that it saved as one object."""


def load(index: Index, folder: Path) -> dict[str, Any]:
    """The dict that was saved, less what is missing."""
    saved, tree = DcpFolder(index, folder), _Node()
    # The paths are in the order of the dict, and the entries in that of the ranks.
    for key in dict.fromkeys([*saved.paths, *saved.entries]):
        if key not in saved.entries:
            index.missing.append(f"the saved dict had {key}, and no file has it")
            continue
        *parents, last = saved.paths.get(key, (key,))
        node = tree
        for parent in parents:
            node = node.setdefault(parent, _Node())
        if (value := saved.value(key)) is not None or not saved.is_tensor(key):
            node[last] = value
    return dict(_with_lists(tree))


def read(index: Index, folder: Path) -> None:
    index.kind = "torch.distributed.checkpoint"
    saved = load(index, folder)
    if (folder / "meta.pt").exists():
        lightning.read(index, load_file(index, folder / "meta.pt") | saved)
        return
    torch_save.read(index, saved)
    if isinstance(saved.get("train_state"), dict) and "ntokens_seen" in saved["train_state"]:
        index.kind = "torchtitan"
        # Asked for the state of an optimizer that has none yet, DCP takes a step to make it.
        index.may_have_dummy_step = True
        index.add_count("train_state's step", number_in(saved["train_state"].get("step")), "equal")
