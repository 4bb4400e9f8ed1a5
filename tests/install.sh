#!/bin/sh
# Installs numafit as a user would, from a wheel and from git, and uses it away from the checkout.
# It is no pytest test because those run in the lab, which has no route to a package index.
set -eu
checkout=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$checkout"
python -m hatchling build --target wheel --directory "$scratch/dist" >/dev/null 2>&1
python -m venv "$scratch/venv"
cd "$scratch"
PATH=$scratch/venv/bin:$PATH

pip install --quiet --no-compile --constraint "$checkout/requirements/runtime.txt" dist/numafit-*.whl
numafit lab run -- sh -ec '
    numafit inspect --root "$NUMAFIT_LAB/n0/root" | grep -q mlx5_7
    kubectl get noderesourcetopology n0 --output yaml | grep -q rdma/hca'
echo "The wheel works."

if git -C "$checkout" rev-parse --verify --quiet HEAD >/dev/null 2>&1; then
    pip uninstall --quiet --yes numafit
    pip install --quiet --no-compile "git+file://$checkout"
    numafit config check "$checkout/examples/agent.yaml" | grep -q 'is valid'
    echo "An install from git works."
else
    echo "Not a git checkout, so an install from git was not tried."
fi
