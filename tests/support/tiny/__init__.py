"""One file for each tiny model, with a function `build(folder, **overrides)` that writes its checkpoint."""
