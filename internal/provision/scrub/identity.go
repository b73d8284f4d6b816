package scrub

import "github.com/prole-image/prole-image/internal/shared/plan"

var (
	logins     = finding{"logins", "the config's user says who may log in"}
	firstBoot  = finding{"first-boot settings of one machine", "the config has user, wifi and cloud-init"}
	personal   = finding{"users' keys, tokens and histories", ""}
	identities = finding{"keys, seeds and leases that each machine makes for itself", ""}
	tokens     = finding{"other software's identities and tokens", "files can add what all nodes are to share"}
)

var loginRules = []rule{
	{finding: logins, files: `~/.ssh/authorized_keys* /etc/ssh/authorized_keys* /etc/dropbear/authorized_keys
		FAT/userconf FAT/userconf.txt FAT/failed_userconf* /etc/security/opasswd`},
	{finding: logins, files: "/etc/shadow?* /etc/passwd?* /var/backups/shadow* /var/backups/passwd*",
		holding: `:!?\$\w+\$`},
	dropLines(logins, "FAT/sysconf.txt", `root_(pw|authorized_key)[ \t]*=`),
	dropLines(logins, "FAT/dietpi.txt /boot/dietpi.txt", `AUTO_SETUP_(GLOBAL_PASSWORD|SSH_PUBKEY)=`),
	dropLines(firstBoot, "/root/.not_logged_in_yet", "PRESET_"), // Armbian's
	{finding: firstBoot, files: "FAT/firstrun.sh FAT/custom.toml FAT/rpi-preseed.toml FAT/armbian_first_run.txt"},
	{finding: personal, files: "~/.ssh/*", holding: "PRIVATE KEY"},
	{finding: personal, files: `~/.ssh/id_* ~/.*_history ~/.netrc ~/.git-credentials ~/.smbcredentials ~/.pgpass
		~/.kube/config ~/.docker/config.json ~/.aws/credentials ~/.gnupg/private-keys-v1.d/* ~/.local/share/keyrings/*
		~/.config/gh/hosts.yml ~/.config/rclone/rclone.conf ~/.vnc/passwd ~/.vnc/private.key ~/.vnc/config.d/*`},
}

var identityRules = []rule{
	{finding: identities, files: `/etc/ssh/ssh_host_* /etc/nvme/hostnqn /etc/nvme/hostid /etc/hostid
		/var/lib/systemd/random-seed /var/lib/urandom/random-seed FAT/loader/random-seed
		/var/lib/systemd/credential.secret /etc/udev/rules.d/70-persistent-net.rules /var/lib/bluetooth/*
		/var/lib/NetworkManager/secret_key /var/lib/NetworkManager/*.lease*
		/var/lib/NetworkManager/no-auto-default.state /var/lib/dhcp/*.leases
		/var/lib/dhcpcd*/duid /var/lib/dhcpcd*/secret /var/lib/dhcpcd*/*.lease* /etc/dhcpcd.duid /etc/dhcpcd.secret`},
	// Debian's open-iscsi makes a name when it finds this line.
	{
		finding: identities, files: "/etc/iscsi/initiatorname.iscsi", holding: "^InitiatorName=",
		edits: []string{"^InitiatorName=.*", "GenerateName=yes"},
	},
	{
		finding: finding{"Dropbear's host keys", ""}, files: "/etc/dropbear/*_host_key*",
		then: []plan.Change{plan.Write("/etc/systemd/system/dropbear.service.d/prole.conf", []byte(dropbearKey), why)},
	},
	{finding: finding{"logs and cloud-init's state of earlier boots", ""}, files: `/var/lib/cloud/instance
		/var/lib/cloud/instances/* /var/lib/cloud/data/* /var/lib/cloud/sem/*
		/var/log/cloud-init*.log* /var/log/installer/* /var/log/journal/* /var/log/auth.log* /var/log/syslog*`},
	{finding: tokens, files: `/var/lib/tailscale/* /etc/wireguard/* /etc/systemd/system/*.wants/wg-quick@*
		/var/lib/zerotier-one/identity.* /var/lib/zerotier-one/*.secret /var/lib/zerotier-one/networks.d/*
		/etc/netbird/config.json /var/lib/netbird/* /etc/nebula/host.* /etc/cloudflared/* ~/.cloudflared/*
		/var/lib/docker/engine-id /var/lib/docker/swarm/* /etc/docker/key.json /var/lib/teleport/*
		/var/lib/containerd/io.containerd.grpc.v1.introspection/uuid /etc/iscsi/nodes/* /var/lib/iscsi/nodes/*
		/etc/salt/pki/minion/* /etc/salt/minion_id /etc/puppetlabs/puppet/ssl/* /var/lib/puppet/ssl/* /etc/chef/*.pem
		/var/lib/ubuntu-advantage/private/* /var/lib/netdata/cloud.d/* /var/lib/netdata/registry/*.id
		~/.config/com.raspberrypi.connect/* ~/.config/syncthing/* ~/.local/state/syncthing/* /etc/krb5.keytab
		/etc/letsencrypt/accounts/* /etc/letsencrypt/archive/* /etc/letsencrypt/keys/* /etc/letsencrypt/live/*
		/etc/cryptsetup-keys.d/* /etc/credstore.encrypted/* /etc/apt/auth.conf.d/90ubuntu-advantage`},
	{finding: tokens, files: "/etc/openvpn/* /etc/openvpn/*/*", holding: "PRIVATE KEY|OpenVPN Static key"},
	{finding: tokens, files: "/etc/systemd/network/*.netdev", holding: `^[ \t]*PrivateKey(File)?[ \t]*=`},
	{finding: tokens, files: "/etc/systemd/system/cloudflared.service", holding: "--token"},
	dropLines(tokens, "/etc/default/tailscaled", `.*tskey-`),

	// k3s's installer keeps its arguments in the unit, and its variables beside it.
	{finding: tokens, files: "/etc/systemd/system/k3s*.service", holding: `token|--server|--node-(name|ip)`},
	dropLines(tokens, "/etc/systemd/system/k3s*.service.env /etc/default/k3s* /etc/systemd/system/k3s*.service.d/*",
		`(export +|Environment="?)?K3S_(\w*TOKEN|URL|NODE_NAME|DATASTORE_|DATA_DIR)`),
	{
		finding: finding{"k3s's settings, which each node writes anew", "the config has k3s.server and k3s.agent"},
		files:   "/etc/rancher/k3s/config.yaml",
	},
	{
		finding: finding{what: "the token, name, address or data-dir of a k3s node"}, refuse: true,
		files: "/etc/rancher/k3s/config.yaml.d/*",
		holding: `^[^#\n]*?(^|[\s{,"'])` +
			`((agent-)?token|server|node-(name|ip|external-ip)|data-dir|datastore-endpoint|vpn-auth)["']? *:`,
	},
}

// dropbearKey is needed because Dropbear does not start without a key, and makes none unasked.
const dropbearKey = `[Service]
Environment=KEY=/etc/dropbear/dropbear_ed25519_host_key
ExecStartPre=/bin/sh -c 'test -e $$KEY || dropbearkey -t ed25519 -f $$KEY'
`
