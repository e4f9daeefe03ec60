"""MXFP4 expert weights: E2M1 codes with one E8M0 scale for each 32, and the ways of storing them."""
