# Calico in eBPF mode, with a chart and a network policy on top. See docs/addons.md.
version: 1
cluster: calico
servers: 3

user:
  name: admin
  ssh-keys: []  # such as [{file: ~/.ssh/id_ed25519.pub}]

k3s:
  server:
    cluster-cidr: 10.52.0.0/16  # Calico's pool follows it

addons:
  vip: {address: 192.168.1.250}  # eBPF reaches the API there, whichever server is up
  calico: {ebpf: true}
  manifests: [manifests]
  charts:
    - name: podinfo
      repo: https://stefanprodan.github.io/podinfo
      namespace: demo
      values: {replicaCount: 2}
