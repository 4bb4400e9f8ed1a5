# Runs once in the guest's tree, when it is built.
set -eu
mkdir -p /share
echo guest >/etc/hostname
printf '127.0.0.1 localhost\n10.0.2.15 guest\n' >/etc/hosts
# These describe the host.
rm -f /etc/resolv.conf /etc/apt/sources.list /etc/apt/sources.list.d/* /etc/apt/apt.conf.d/99mmdebstrap
systemd-machine-id-setup

cat >/etc/ssh/sshd_config <<END
HostKey /etc/ssh/ssh_host_ed25519_key
AuthorizedKeysFile /share/key.pub
PasswordAuthentication no
StrictModes no
END
mkdir -p /etc/systemd/system/ssh.service.d
printf '[Service]\nExecStartPost=touch /share/booted\n' >/etc/systemd/system/ssh.service.d/booted.conf
# Bash would read its start-up files for each command.
usermod --shell /bin/sh root

# Emulated, every unit costs time. With no coldplug, only drivers that are asked for get loaded.
systemctl disable containerd.service
systemctl mask getty.target timers.target systemd-udev-trigger.service systemd-logind.service \
    systemd-binfmt.service proc-sys-fs-binfmt_misc.automount systemd-random-seed.service \
    systemd-journal-flush.service e2scrub_reap.service ldconfig.service modprobe@.service \
    dev-hugepages.mount dev-mqueue.mount sys-kernel-debug.mount sys-kernel-tracing.mount \
    sys-kernel-config.mount sys-fs-fuse-connections.mount rdma-load-modules@.service rdma-ndd.service
mkdir -p /etc/systemd/system-generators
for generator in /usr/lib/systemd/system-generators/*; do
    ln -s /dev/null "/etc/systemd/system-generators/${generator##*/}"
done
/usr/lib/systemd/systemd-update-done

python3 -m compileall -q -j 0 /opt/dependencies
