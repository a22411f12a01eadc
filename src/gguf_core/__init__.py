"""Serve GGUF files on stock vLLM. Importing this package imports nothing else."""
