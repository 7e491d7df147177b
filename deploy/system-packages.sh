#!/bin/sh
# Installs system packages in an image, by the names that Debian and Ubuntu give them.
set -eu

[ $# -gt 0 ] || exit 0
if ! command -v apt-get >/dev/null; then
  echo "The base image has no apt-get. Use one of Debian or Ubuntu, or one that already has $*," \
    "and then set the build arguments BUILD_PACKAGES and SYSTEM_PACKAGES to nothing." >&2
  exit 1
fi
export DEBIAN_FRONTEND=noninteractive
apt-get update
apt-get install --yes --no-install-recommends "$@"
apt-get clean
