"""`cairn-install`. ./run imports `stack` before anything is installed, so keep this file empty."""
