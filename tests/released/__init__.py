"""What release 0.1.0 (commit 21ca0cd) stored and offered. Its own code wrote these files; never write them again.

`results.db.gz`, `snapshot.json.gz` and `bundle.json.gz` hold one history: a tuning of `ops.py` and of `gemm` on the
CPU, an import of one made-up AITER table, and a second tuning that was rolled back. `surface.json` is what
`surface.py` printed.
"""
