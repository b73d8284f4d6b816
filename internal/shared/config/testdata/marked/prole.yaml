# Every secret here, and in the files beside this, begins with the same word. So does this: MARKED-comment
version: 1
cluster: home
servers: 3
user: {name: pi, password-hash: "$6$salt$MARKED.hash"}
wifi: {ssid: attic, password: "MARKED-wifi", country: "NO"}
tailscale: {auth-key: {env: MARKED_ENV}, control-url: "https://me:MARKED-control@hs.example.com"}
external: {url: "https://192.0.2.1:6443", token: "K10abcdef0123456789::node:MARKED-external"}
kernel-args: [quiet, cgroup_enable=memory, rd.iscsi.password=MARKED-kernel]
files:
  - {path: /etc/one, content: MARKED-content}
  - {path: /etc/two, content: "[db]\nanything = MARKED-line\n", mode: "0600"}
  - {path: /etc/three, source: extra.env}
cloud-init: {user-data: user-data}
storage:
  mounts: [{path: /mnt/nas, device: //nas/share, type: cifs, options: "ro,username=me,password=MARKED-mount"}]
k3s:
  new-keys: [future]
  server:
    cluster-cidr: 10.42.0.0/16
    secrets-encryption: true
    etcd-s3-secret-key: MARKED-s3
    datastore-endpoint: "mysql://me:MARKED-mysql@tcp(db:3306)/k3s"
    future: MARKED-future
    tls-san: [api.example.com, {file: secret.txt}]
    kube-apiserver-arg: [v=2, oidc-anything=MARKED-arg]
registries:
  mirrors: {docker.io: {endpoint: ["https://mirror.example.com/v2?sig=MARKED-query"], rewrite: {"^a": MARKED-rewrite}}}
  configs:
    one.example.com: {auth: {username: me, password: MARKED-registry}, tls: {key_file: client.key}}
    two.example.com: {auth: {auth: bWU6TUFSS0VELWxvZ2lu, identity_token: MARKED-identity}}
addons:
  manifests: [manifests, "https://example.com/MARKED-path/app.yaml"]
  charts:
    - name: app
      repo: https://MARKED-user@charts.example.com
      password: MARKED-chart
      values: {db: {anything: MARKED-value}, list: [MARKED-item]}
      values-files: [values.yaml]
  flux:
    url: https://git:MARKED-git@git.example.com/fleet
    password: MARKED-flux
    sops-age-key: MARKED-age
    deploy-key: "-----BEGIN KEY-----\nMARKED-deploy\n-----END KEY-----\n"
nodes:
  - {match: "dc:a6:32:00:00:01", name: pi1, k3s: {agent: {vpn-auth: "name=tailscale,joinKey=MARKED-vpn"}}}
