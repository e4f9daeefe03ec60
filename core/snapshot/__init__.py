"""Results as data: trials, winners and snapshots."""
