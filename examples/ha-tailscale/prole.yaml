# Three servers on embedded etcd, wherever they stand. All their traffic goes over Tailscale.
# Any further machine becomes an agent. See docs/tailscale.md.
version: 1
cluster: pfv
servers: 3

user:
  name: admin
  ssh-keys: []  # such as [{file: ~/.ssh/id_ed25519.pub}]

tailscale:
  auth-key: {file: tailscale.key}  # put your own key there
  # control-url: https://headscale.example.com

k3s:
  server:
    tls-san: [k3s.example.com]  # further names for the API; each server's tailnet address is there already
    etcd-snapshot-schedule-cron: "0 */6 * * *"
