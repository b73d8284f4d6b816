# Every board and every named base. Adding either is one entry here; the
# fields are described in boards.go.

boards:
  - name: rpi3
    description: Raspberry Pi 3, 3+ and Compute Module 3
    arches: [arm64, arm]
    boot: pi
    default-base: raspios-trixie
    kernel-args: &cgroups [cgroup_memory=1, cgroup_enable=memory]
    filters: [pi3, pi3+, cm3, cm3+]
  - name: rpi4
    description: Raspberry Pi 4, 400 and Compute Module 4
    arches: [arm64, arm]
    boot: pi
    default-base: raspios-trixie
    kernel-args: *cgroups
    filters: [pi4, pi400, cm4, cm4s]
  - name: rpi5
    description: Raspberry Pi 5, 500 and Compute Module 5
    arches: [arm64, arm]
    boot: pi
    default-base: raspios-trixie
    kernel-args: *cgroups
    filters: [pi5, pi500, cm5]
    kernel-4k: kernel8.img
  - name: x86
    description: 64-bit PC or virtual machine, BIOS or UEFI
    arches: [amd64]
    boot: grub
    default-base: debian-cloud
    kernel-args: *cgroups

bases:
  - name: raspios-trixie
    description: Raspberry Pi OS Lite 13, 64-bit
    boot: pi
    arch: arm64
    index: https://downloads.raspberrypi.com/raspios_lite_arm64/images/
    release: 'raspios_lite_arm64-[0-9-]+'
    file: '[0-9-]+-raspios-trixie-arm64-lite\.img\.xz'
  - name: raspios-trixie-armhf
    description: Raspberry Pi OS Lite 13, 32-bit
    boot: pi
    arch: arm
    index: https://downloads.raspberrypi.com/raspios_lite_armhf/images/
    release: 'raspios_lite_armhf-[0-9-]+'
    file: '[0-9-]+-raspios-trixie-armhf-lite\.img\.xz'
  - name: raspios-bookworm
    description: Raspberry Pi OS Lite 12, 64-bit
    boot: pi
    arch: arm64
    index: https://downloads.raspberrypi.com/raspios_oldstable_lite_arm64/images/
    release: 'raspios_oldstable_lite_arm64-[0-9-]+'
    file: '[0-9-]+-raspios-bookworm-arm64-lite\.img\.xz'
  - name: raspios-bookworm-armhf
    description: Raspberry Pi OS Lite 12, 32-bit
    boot: pi
    arch: arm
    index: https://downloads.raspberrypi.com/raspios_oldstable_lite_armhf/images/
    release: 'raspios_oldstable_lite_armhf-[0-9-]+'
    file: '[0-9-]+-raspios-bookworm-armhf-lite\.img\.xz'
  - name: ubuntu-24.04
    description: Ubuntu Server 24.04 for Raspberry Pi
    boot: pi
    arch: arm64
    index: https://cdimage.ubuntu.com/releases/24.04/release/
    file: 'ubuntu-24\.04[.0-9]*-preinstalled-server-arm64\+raspi\.img\.xz'
    sums: SHA256SUMS
  - name: ubuntu-26.04
    description: Ubuntu Server 26.04 for Raspberry Pi
    boot: pi
    arch: arm64
    index: https://cdimage.ubuntu.com/releases/26.04/release/
    file: 'ubuntu-26\.04[.0-9]*-preinstalled-server-arm64\+raspi\.img\.xz'
    sums: SHA256SUMS
  - name: debian-cloud
    description: Debian 13 generic cloud image
    boot: grub
    arch: amd64
    index: https://cloud.debian.org/images/cloud/trixie/
    release: '[0-9]{8}-[0-9]+'
    file: 'debian-13-generic-amd64-[0-9-]+\.qcow2'
    sums: SHA512SUMS
  - name: debian-cloud-12
    description: Debian 12 generic cloud image
    boot: grub
    arch: amd64
    index: https://cloud.debian.org/images/cloud/bookworm/
    release: '[0-9]{8}-[0-9]+'
    file: 'debian-12-generic-amd64-[0-9-]+\.qcow2'
    sums: SHA512SUMS
  - name: ubuntu-24.04
    description: Ubuntu Server 24.04 cloud image
    boot: grub
    arch: amd64
    index: https://cloud-images.ubuntu.com/releases/noble/
    release: 'release-[0-9]{8}(\.[0-9]+)?'
    file: 'ubuntu-24\.04-server-cloudimg-amd64\.img'
    sums: SHA256SUMS
  - name: ubuntu-26.04
    description: Ubuntu Server 26.04 cloud image
    boot: grub
    arch: amd64
    index: https://cloud-images.ubuntu.com/releases/resolute/
    release: 'release-[0-9]{8}(\.[0-9]+)?'
    file: 'ubuntu-26\.04-server-cloudimg-amd64\.img'
    sums: SHA256SUMS
