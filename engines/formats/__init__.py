"""Other engines' files of tuned configs: reading them, following their rules, and writing them back."""
