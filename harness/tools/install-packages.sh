#!/bin/sh
# Installs the Debian packages that dmagate and its tests need, if any is missing.
set -eu

python=${PYTHON:-python3}
if command -v "$python" >/dev/null && ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
	echo "dmagate needs Python 3.11 or later, and $python is $("$python" -V 2>&1). Name another: make PYTHON=python3.11" >&2
	exit 2
fi

packages="acpica-tools bc bison busybox-static ca-certificates ccache cpio debian-archive-keyring ethtool flex gcc git
gpg gpg-agent gpgv iproute2 iputils-ping iptables kmod libarchive13 libc6-dev libcmocka-dev libelf-dev libglib2.0-dev libjson-c-dev lz4
make nftables ninja-build pahole patch perl pkg-config python3-venv qemu-system-data seabios xz-utils zlib1g-dev zstd $*"

if ! command -v apt-get >/dev/null; then
	echo "There is no apt here. Install what \`.venv/bin/dmagate doctor\` asks for." >&2
	exit 0
fi

# A package may be installed under a newer name that provides the one asked for.
installed=$(dpkg-query --show --showformat='${db:Status-Status} ${Package} ${Provides}\n' |
	sed -n 's/^installed //p' | tr ', ' '\n')
missing=
for package in $packages; do
	echo "$installed" | grep -qxF "$package" || missing="$missing $package"
done
[ -n "$missing" ] || exit 0

sudo=
if [ "$(id -u)" -ne 0 ]; then
	sudo=sudo
	echo "Using sudo to install:$missing"
else
	echo "Installing:$missing"
fi
# An unrelated source that cannot be reached should not stop this.
$sudo apt-get update -qq || true
# shellcheck disable=SC2086
$sudo env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends $missing >/dev/null
