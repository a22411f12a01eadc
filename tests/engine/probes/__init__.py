"""Scripts that `running.probe` starts: each takes the JSON arguments of an `LLM`, and a file for its findings."""
