#!/bin/sh
# Generates numafit_proto from its .proto files into the given folder (default: in place).
# Needs the development environment on the PATH.
set -eu
cd "$(dirname "$0")"
out=${1:-.}
python -m grpc_tools.protoc -I . --python_out="$out" --grpc_python_out="$out" \
    --mypy_out="quiet:$out" --mypy_grpc_out="quiet:$out" numafit_proto/*.proto
