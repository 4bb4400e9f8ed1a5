# Runs once in the base image's tree, and leaves it like that of Debian's slim image.
set -eu
# These describe the host.
cd /etc
rm -f hostname resolv.conf apt/sources.list apt/sources.list.d/* apt/apt.conf.d/99mmdebstrap

for folder in doc info locale man; do
    echo "path-exclude /usr/share/$folder/*"
    find "/usr/share/$folder" ! -type d ! -name copyright -delete
done >/etc/dpkg/dpkg.cfg.d/slim
echo 'path-include /usr/share/doc/*/copyright' >>/etc/dpkg/dpkg.cfg.d/slim
apt-get clean
rm -rf /var/lib/apt/lists/*
