"""What is known of operators and of the packages that supply fused kernels."""
