"""Models for the commands, the tests and the benchmarks: built in, from Megatron's flags, or from a config."""
