#!/bin/bash
# The Ascend image's entry point: runs its arguments with CANN's variables set.

if [ ! -r "$CANN_SET_ENV" ]; then
  echo "There is no $CANN_SET_ENV. Set CANN_SET_ENV to the path of CANN's set_env.sh." >&2
  exit 1
fi
command=("$@")
set -- # Huawei's script would take them for its own.
source "$CANN_SET_ENV" >&2
exec "${command[@]}"
