"""A model's blocks, from the modules that `transformers` builds for it. The only part that imports torch."""
