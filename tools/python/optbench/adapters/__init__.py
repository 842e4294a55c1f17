"""How each family of optimizers holds its settings and state."""
