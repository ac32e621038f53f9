"""A plain GPT or Llama of any shape, for the commands, the tests and the benchmarks."""
