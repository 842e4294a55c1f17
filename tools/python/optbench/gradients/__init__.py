"""Follows a step's gradient from each backward pass to the optimizer."""
