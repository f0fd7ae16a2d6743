#!/bin/sh
# For manifests that call Kubernetes' migrate-if-needed.sh. `migrate` reads the same variables itself
# (DATA_DIRECTORY, TARGET_VERSION, TARGET_STORAGE...), so an image without a shell can call it directly.
set -eu

beside=$(dirname -- "$0")/migrate
if [ -f "$beside" ] && [ -x "$beside" ]; then
  exec "$beside" "$@"
fi
exec migrate "$@"
