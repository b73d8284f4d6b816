# A system like Debian's "generic" cloud image: its packages, partitions, GRUB and first boot.
. "$(dirname "$0")/common.sh"

bootstrap linux-image-amd64 grub-cloud-amd64 cloud-init cloud-guest-utils cloud-initramfs-growroot netplan.io \
	systemd-resolved libnss-resolve libnss-myhostname systemd-timesyncd libpam-systemd unattended-upgrades apparmor \
	polkitd iptables openssh-server init dbus udev sudo e2fsprogs dosfstools zstd iproute2 iputils-ping netbase \
	linux-sysctl-defaults procps ca-certificates tzdata

truncate -s 3G "$IMAGE"
sfdisk --quiet "$IMAGE" <<END
label: gpt
p14: start=2048, size=6144, type=21686148-6449-6E6F-744E-656564454649
p15: start=8192, size=253952, type=uefi
p1: start=262144, size=6027264, type=4F68BCE3-E8CD-4DB1-96E7-FBCAF984B709
END
partuuid() { sfdisk --part-uuid "$IMAGE" "$1" | tr A-F a-f; }
put /etc/fstab <<END
PARTUUID=$(partuuid 1) / ext4 rw,discard,errors=remount-ro,x-systemd.growfs 0 1
PARTUUID=$(partuuid 15) /boot/efi vfat defaults,umask=077 0 2
END

# gfxterm, and the serial port as the last console, come with grub-cloud-amd64.
printf 'GRUB_DISABLE_LINUX_UUID=true\nGRUB_DISABLE_LINUX_PARTUUID=\n' | put /etc/default/grub.d/10_cloud.cfg
echo GRUB_TIMEOUT=0 | put /etc/default/grub.d/15_timeout.cfg
put /etc/cloud/cloud.cfg.d/01_debian_cloud.cfg <<END
system_info:
  default_user: {name: debian, lock_passwd: true, shell: /bin/bash, sudo: ["ALL=(ALL) NOPASSWD:ALL"]}
END
# There is no network file: that, a user and host keys are left to cloud-init, which finds no cloud on a real machine.
ln -s ../run/systemd/resolve/stub-resolv.conf root/etc/resolv.conf
: >root/etc/hostname
: >root/etc/machine-id
printf '127.0.0.1 localhost\n::1 localhost ip6-localhost ip6-loopback\n' | put /etc/hosts
inside systemctl enable systemd-networkd.service
mkdir -p root/boot/efi

move_in 1 -O metadata_csum_seed,orphan_file
# Not told of the disk, GRUB's core image searches for the root filesystem's UUID.
inside grub-install --target=i386-pc --no-bootsector --force --modules='ext2 part_gpt' /dev/null
inside /usr/lib/grub/i386-pc/grub-bios-setup --directory=/boot/grub/i386-pc --force "$disk"
inside grub-install --target=x86_64-efi --efi-directory=/boot/efi --no-nvram --force --force-extra-removable
inside update-grub
move_out 15 /boot/efi
