#!/bin/sh
# Prepares the empty root $1 before any package is installed.
set -eu
root=$1

# An mmdebstrap that is older than the suite does not add its security archive.
sources=$root/etc/apt/sources.list
if [ -z "$MIRROR" ] && ! grep -q -- "$SUITE-security" "$sources"; then
	sed -n "1s| $SUITE |-security $SUITE-security |p" "$sources" >security.list
	cat security.list >>"$sources"
fi

mkdir -p "$root$FAT_DIR" "$root/etc/default"
install -D -m 755 grow-root "$root/usr/local/sbin/grow-root"
install -D -m 644 grow-root.service "$root/etc/systemd/system/grow-root.service"

cat >"$root/etc/fstab" <<END
UUID=$ROOT_UUID / ext4 defaults,noatime,errors=remount-ro 0 1
UUID=$FAT_UUID $FAT_DIR vfat defaults,nofail 0 2
END
