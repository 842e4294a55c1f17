"""The child process of `optbench run --subject`, which drives a PyTorch optimizer."""
