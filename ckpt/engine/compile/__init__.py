"""Policies under `torch.compile`, where the compiler does the recomputing."""
