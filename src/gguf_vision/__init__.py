"""Images for GGUF models: the vision tower in an mmproj file, and the settings of its processor."""
