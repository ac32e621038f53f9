"""What is known of other packages: their attention kernels, custom Functions, state and own checkpointing."""
