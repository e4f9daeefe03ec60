"""One file a revision, named `NNNN_what.py`, where NNNN is its id."""
