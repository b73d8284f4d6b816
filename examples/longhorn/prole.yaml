# Longhorn, with what it needs of each machine. Its /var/lib/longhorn is on the data disk by itself.
version: 1
cluster: storage
servers: 3

user:
  name: admin
  ssh-keys: []  # such as [{file: ~/.ssh/id_ed25519.pub}]

packages: [open-iscsi, nfs-common, cryptsetup, dmsetup, curl]  # NFS is for shared volumes, cryptsetup for encrypted ones
host:
  modules: [iscsi_tcp, dm_crypt]
  units: [iscsid.service]

addons:
  charts:
    - name: longhorn
      repo: https://charts.longhorn.io
      namespace: longhorn-system
      values:
        persistence: {defaultClass: false}  # k3s's local-path stays the default; ask for storageClassName: longhorn
