"""A rule that only the tests have. It is never sampled, and no package follows it."""

CLASSES = {}
SUBJECTS = {}
