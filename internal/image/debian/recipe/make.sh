#!/bin/sh
# Makes the filesystems of the Debian base inside $IMAGE. It runs as root of a
# private user, mount and PID namespace, in a work directory that holds this recipe.
set -eu
umask 022

if [ -n "$QEMU" ]; then
	# A binfmt_misc of our own leaves the machine's table alone. Before Linux 6.7
	# there is none to be had, and the machine's own handler must serve.
	mkdir binfmt
	if mount -t binfmt_misc none binfmt 2>/dev/null; then
		printf ':prole:M::%s:%s:%s:F' "$QEMU_MAGIC" "$QEMU_MASK" "$QEMU" >binfmt/register
	fi
fi

# Each package would make the initramfs again, which takes minutes under
# emulation, so its program is diverted until customize.sh runs it once.
mmdebstrap --mode=root --skip=check/qemu --variant=apt --architectures="$ARCH" \
	--components=main,non-free-firmware --include="$PACKAGES" --aptopt="$PWD/apt.conf" \
	--setup-hook='sh setup.sh "$1"' \
	--essential-hook='chroot "$1" dpkg-divert --quiet --local --no-rename --add /usr/sbin/update-initramfs' \
	--essential-hook='ln -s /usr/bin/true "$1/usr/sbin/update-initramfs"' \
	--customize-hook='cp customize.sh "$1/tmp" && chroot "$1" sh /tmp/customize.sh' \
	"$SUITE" root ${MIRROR:+"$MIRROR"}

# Nothing of the building machine may reach the cards.
rm -f root/etc/apt/apt.conf.d/99mmdebstrap root/etc/resolv.conf
ln -s /run/connman/resolv.conf root/etc/resolv.conf

mv "root$FAT_DIR" fat
mkdir "root$FAT_DIR"
[ "$BOOT" = pi ] || mv root/boot/grub/bios-boot.img root/boot/grub/bios-core.img .

root_mib=$(($(du -sm root | cut -f1) * 11 / 10 + 448))
truncate -s "$((ROOT_START + root_mib + 1))M" "$IMAGE"
mkfs.vfat -F 32 -s 2 -n BOOT -i "$FAT_ID" -h "$((FAT_START * 2048))" --offset "$((FAT_START * 2048))" \
	"$IMAGE" "$(((ROOT_START - FAT_START) * 1024))" >/dev/null 2>&1
MTOOLS_SKIP_CHECK=1 mcopy -s -i "$IMAGE@@${FAT_START}M" fat/* ::
mkfs.ext4 -qF -b 4096 -L rootfs -U "$ROOT_UUID" -d root \
	-E "offset=$((ROOT_START * 1048576)),nodiscard" "$IMAGE" "${root_mib}M"
