"""Speculative decoding from a GGUF's own MTP layer. Importing this package imports nothing else."""
