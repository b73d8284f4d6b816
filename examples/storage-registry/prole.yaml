# A server with a required mount, an agent on Wi-Fi, and a private registry. See docs/playbooks.md.
version: 1
cluster: prole

user:
  name: admin
  ssh-keys: []  # such as [{file: ~/.ssh/id_ed25519.pub}]

wifi: {ssid: attic, password: {file: wifi.password}, country: US}

storage:
  data: auto

registries:
  mirrors:
    docker.io: {endpoint: ["https://registry.example.com:5000"]}
  configs:
    registry.example.com:5000:
      auth: {username: prole, password: {file: registry.password}}

nodes:
  - match: "dc:a6:32:00:00:01"
    name: pi
    role: server
    storage:
      data: LABEL=k3s
      mounts: [{path: /mnt/media, device: LABEL=media}]
  - match: "dc:a6:32:00:00:02"
    name: retropie
    role: agent
    network: {interface: wifi}
    taints: ["dedicated=games:NoSchedule"]
