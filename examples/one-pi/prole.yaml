# One Raspberry Pi, with a blank USB SSD for its data. Any further machine becomes an agent.
version: 1
cluster: home

user:
  name: admin
  ssh-keys: []  # such as [{file: ~/.ssh/id_ed25519.pub}]
