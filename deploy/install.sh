#!/bin/sh
# Runs this clone's cairn-install with these arguments, where there is only Python.
set -eu

tool=$(mktemp -d)
trap 'rm -rf "$tool"' EXIT
clone=$(cd "$(dirname "$0")/.." && pwd)
# uv reads none of pip's settings.
[ -z "${PIP_INDEX_URL:-}" ] || export UV_DEFAULT_INDEX="${UV_DEFAULT_INDEX:-$PIP_INDEX_URL}"

python3 -m venv "$tool"
"$tool/bin/pip" install --quiet --constraint "$clone/constraints.txt" "$clone/installer"
"$tool/bin/cairn-install" "$@"
