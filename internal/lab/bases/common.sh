# What both recipes do alike. They run as root of a mount namespace of their own,
# in an empty directory, and write the raw image $IMAGE.
set -eu
umask 022
export LC_ALL=C.UTF-8 MTOOLS_SKIP_CHECK=1 PATH="$PATH:/usr/sbin:/sbin"

# put writes its input to a file of the system.
put() { install -D -m "${2:-644}" /dev/stdin "root$1"; }

inside() { chroot root "$@"; }

# bootstrap installs Debian 13 in ./root. Making the initramfs is left to the recipe, to be done once.
bootstrap() {
	apt-config dump | grep -E '^Acquire::(https?::Proxy|Check-Valid-Until) ' >apt.conf || true
	mmdebstrap --variant=apt --aptopt="$PWD/apt.conf" --include="$*" \
		--essential-hook='chroot "$1" dpkg-divert --quiet --local --no-rename --add /usr/sbin/update-initramfs' \
		--essential-hook='ln -s /usr/bin/true "$1/usr/sbin/update-initramfs"' \
		trixie root ${PROLE_DEBIAN_MIRROR:-}
	rm root/usr/sbin/update-initramfs root/etc/apt/apt.conf.d/99mmdebstrap
	inside dpkg-divert --quiet --local --rename --remove /usr/sbin/update-initramfs
	rm -f root/etc/ssh/ssh_host_* root/var/lib/dbus/machine-id root/etc/resolv.conf
}

# move_in NUMBER MKFS-OPTION... makes the root filesystem from ./root and mounts it there, so that GRUB's own
# programs can work on a disk. It sets $disk, a loop device that goes with the namespace.
move_in() {
	number=$1
	shift
	disk=$(losetup --find --show --partscan "$IMAGE")
	trap 'losetup --detach "$disk"' EXIT
	[ -e "${disk}p$number" ] || partx --add "$disk" # for a kernel that cannot read the table
	mkfs.ext4 -q -d root "$@" "${disk}p$number"
	mount "${disk}p$number" root
	mount -t proc proc root/proc
	mount -t sysfs -o ro sysfs root/sys
	# The system sees no disk but its own. Without the link, GRUB would not name root by its PARTUUID.
	mount -t tmpfs tmpfs root/dev
	cp -a /dev/null /dev/zero /dev/urandom "$disk" "$disk"p* root/dev/
	ln -s /proc/self/fd root/dev/fd
	mkdir -p root/dev/disk/by-partuuid
	ln -s "${disk}p$number" "root/dev/disk/by-partuuid/$(partx -go UUID "${disk}p$number")"
	inside update-initramfs -c -k "$(ls root/usr/lib/modules)"
}

# move_out NUMBER DIRECTORY MKFS-OPTION... moves a directory into a FAT partition, and unmounts the system.
move_out() {
	fat=${disk}p$1 dir=root$2
	shift 2
	mkfs.vfat "$@" "$fat"
	mcopy -s -i "$fat" "$dir"/* ::
	rm -r "${dir:?}"/*
	umount --recursive root
}
