# Pi 4s, Pi 5s and a mini PC. Build one image for each board; each machine finds its own entry at its first boot.
version: 1
cluster: shelf
servers: 3

user:
  name: admin
  ssh-keys: []  # such as [{file: ~/.ssh/id_ed25519.pub}]

packages: [nfs-common]
host:
  sysctl: {fs.inotify.max_user_instances: 1024}
  ntp: [192.168.1.1]
  # ca-certificates: [lan-ca.pem]

boards:
  rpi4:
    kernel-args: ["usb-storage.quirks=152d:0578:u"]  # a USB adapter that fails with UAS
  rpi5:
    config-txt: [dtparam=pciex1]  # an NVMe disk
  x86:
    host:
      sysctl: {fs.inotify.max_user_instances: 8192}  # wins over the one above
      units: [fstrim.timer]

nodes:
  - match: "dc:a6:32:01:02:03"
    name: zigbee
    labels: {stick: zigbee}
    host: {modules: [cp210x]}
    files:
      - path: /etc/udev/rules.d/99-zigbee.rules
        content: |
          SUBSYSTEM=="tty", ATTRS{idVendor}=="10c4", ATTRS{idProduct}=="ea60", SYMLINK+="zigbee"
  - name: nuc  # the machine whose disk was written with flash --name nuc
    role: server
    packages: [smartmontools]
    kernel-args: [pcie_aspm=off]
    host: {units: [smartmontools.service]}
