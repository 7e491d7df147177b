"""MXFP4 weights."""
