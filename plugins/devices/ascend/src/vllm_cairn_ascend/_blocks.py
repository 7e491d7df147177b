"""The size of the cache's blocks, which the device must know without importing its kernels."""

BLOCK = 128
