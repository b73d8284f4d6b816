# Three servers behind one address, and Flux following a repository. See docs/addons.md.
version: 1
cluster: fleet
servers: 3

user:
  name: admin
  ssh-keys: []  # such as [{file: ~/.ssh/id_ed25519.pub}]

k3s:
  server: {disable: [traefik]}

addons:
  vip: {address: 192.168.1.250}  # free, on the servers' LAN, and outside DHCP's range
  flux:
    url: git@github.com:example/fleet.git  # build makes a deploy key, and prints its public half
    branch: main
    path: clusters/home
    known-hosts:  # without it, build asks the host and pins the answer
      - github.com ecdsa-sha2-nistp256 AAAAE2VjZHNhLXNoYTItbmlzdHAyNTYAAAAIbmlzdHAyNTYAAABBBEmKSENjQEezOmxkZMy7opKgwFB9nkt5YRrYMjNuG5N87uRgg6CLrbo5wAdT/y6v0mKV0U2w0WZ2YB/++Tpockg=
    # sops-age-key: {file: age.key}
