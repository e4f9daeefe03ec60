"""Speed goals, as ratios measured side by side. Run each as `python -m benchmarks.NAME`."""
