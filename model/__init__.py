"""The one model definition, its presets and its weights on disk. Nothing here names a backend."""
