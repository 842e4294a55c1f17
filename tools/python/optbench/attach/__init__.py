"""Finds a job's optimizers and models, where the job does not name them."""
