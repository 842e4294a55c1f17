"""For each rule, its spec and a module of its name. The module has:

CLASSES   the adapter for each optimizer class that follows the rule, by package and class name.
          For bitsandbytes, whose classes share their code, the name is the `optimizer_name`.
Blocks    a subclass of BlockSums with the identities that hold for the rule's sums.
ShardSums only if the rule reaches over the tensor: a subclass of ShardSums.
SUBJECTS  the factory for each built-in `--subject` that has the rule.
"""
