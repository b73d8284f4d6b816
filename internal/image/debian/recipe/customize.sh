#!/bin/sh
# Finishes the installed system, from inside it.
set -eu
rm /tmp/customize.sh /usr/sbin/update-initramfs
dpkg-divert --quiet --local --rename --remove /usr/sbin/update-initramfs
kernel=$(ls /usr/lib/modules)

echo localhost >/etc/hostname
printf '127.0.0.1 localhost\n::1 localhost ip6-localhost ip6-loopback\n' >/etc/hosts
echo LANG=C.UTF-8 >/etc/locale.conf
rm -f /etc/ssh/ssh_host_* /var/lib/dbus/machine-id
systemctl enable grow-root.service

# With connman's DNS proxy, resolv.conf names only loopback, which pods cannot use.
mkdir -p /etc/systemd/system/connman.service.d
cat >/etc/systemd/system/connman.service.d/no-dns-proxy.conf <<END
[Service]
ExecStart=
ExecStart=/usr/sbin/connmand -n --nodnsproxy
END

echo RESUME=none >/etc/initramfs-tools/conf.d/resume
# There is no root device to probe yet, and without its type the initramfs gets no fsck.
echo FSTYPE=ext4 >/etc/initramfs-tools/conf.d/fstype
if [ "$BOOT" = pi ]; then
	# Its default, /dev/mmcblk0p2, is wrong on a Pi 4 and for USB boot.
	echo "ROOTPART=UUID=$ROOT_UUID" >>/etc/default/raspi-firmware
fi
# On a Pi this also fills the firmware partition.
update-initramfs -c -k "$kernel"
[ "$BOOT" = grub ] || exit 0

# grub-install and update-grub need a real disk, so their work is done by hand.
# The first kernel update replaces this grub.cfg with a generated one.
console="console=ttyS0,115200 console=tty0"
mkdir -p /boot/grub /boot/efi/EFI/BOOT /boot/efi/EFI/debian /etc/default/grub.d
cat >/etc/default/grub <<END
GRUB_DEFAULT=0
GRUB_TIMEOUT=1
GRUB_DISTRIBUTOR=Debian
GRUB_TERMINAL=console
GRUB_CMDLINE_LINUX="$console"
END
cat >/boot/grub/grub.cfg <<END
set timeout=1
menuentry 'Debian GNU/Linux' {
	search --no-floppy --fs-uuid --set=root $ROOT_UUID
	linux /boot/vmlinuz-$kernel root=UUID=$ROOT_UUID ro $console
	initrd /boot/initrd.img-$kernel
}
END
cp -r /usr/lib/grub/i386-pc /boot/grub/
mkdir /boot/grub/x86_64-efi
cp /usr/lib/grub/x86_64-efi/*.mod /usr/lib/grub/x86_64-efi/*.lst /boot/grub/x86_64-efi/

cp /usr/lib/grub/i386-pc/boot.img /boot/grub/bios-boot.img
grub-mkimage -O i386-pc -p '(,gpt3)/boot/grub' -o /boot/grub/bios-core.img biosdisk part_gpt ext2

# Debian's signed shim and GRUB, at the path that firmware tries on any disk.
cp /usr/lib/shim/shimx64.efi.signed /boot/efi/EFI/BOOT/BOOTX64.EFI
cp /usr/lib/grub/x86_64-efi-signed/grubx64.efi.signed /boot/efi/EFI/BOOT/grubx64.efi
cat >/boot/efi/EFI/debian/grub.cfg <<END
search --no-floppy --fs-uuid --set=root $ROOT_UUID
set prefix=(\$root)/boot/grub
configfile \$prefix/grub.cfg
END
