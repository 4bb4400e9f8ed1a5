# Arguments: the folder with the archives, then the command that runs a program of containerd's package.
# It runs in namespaces of its own, with whose end containerd ends too.
set -eu
cd "$1"
shift
mount -t tmpfs none /run
cat >config.toml <<END
version = 2
root = "$PWD/root"
disabled_plugins = ["io.containerd.grpc.v1.cri", "io.containerd.internal.v1.opt"]
END
"$@/containerd" --config config.toml --log-level error &
for archive in *.tar; do
    for _ in $(seq 300); do [ -S /run/containerd/containerd.sock ] || sleep 0.1; done
    "$@/ctr" --namespace k8s.io images import "$archive"
done
kill $!
wait $!
