#!/bin/sh
# Passes its arguments to `emberline`. With none, it runs `lambda` on Lambda and `serve` elsewhere.
set -eu

if [ $# -eq 0 ]; then
    if [ -n "${AWS_LAMBDA_RUNTIME_API:-}" ]; then set -- lambda; else set -- serve; fi
fi
export EMBERLINE_PORT="${EMBERLINE_PORT:-${PORT:-8000}}"
exec emberline "$@"
