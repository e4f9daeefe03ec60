"""A model's blocks, as far as its config's keys tell them."""
