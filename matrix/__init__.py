"""The feature matrix: engine runs in which every pair of features meets. See `--help`."""
