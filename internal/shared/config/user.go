package config

import (
	"slices"
	"strings"
)

// User is the login account, which may use sudo without a password.
type User struct {
	Name         string   `yaml:"name" is:"user" doc:"Default: admin."`
	SSHKeys      []string `yaml:"ssh-keys,omitempty" doc:"Public keys, each as one line of authorized_keys."`
	PasswordHash Secret   `yaml:"password-hash,omitempty" doc:"A crypt(3) hash for the console. Without it the password is locked."`
}

func (l *loader) checkUser(u *User) {
	if slices.Contains([]string{"root", "daemon", "bin", "sys", "nobody", "sshd"}, u.Name) {
		l.fault("user.name", u.Name+" is a system account", "choose another name; the user may use sudo")
	}
	for i, line := range u.SSHKeys {
		u.SSHKeys[i] = strings.TrimSpace(line)
		if problem := sshKeyProblem(u.SSHKeys[i]); problem != "" {
			l.fault(item("user.ssh-keys", i), problem,
				"paste the one line of a .pub file, such as ~/.ssh/id_ed25519.pub; `ssh-keygen` makes one")
		}
	}
	if u.PasswordHash != "" && !l.matches(`^\$[0-9a-z]+\$[./A-Za-z0-9$=,]{20,}$`, string(u.PasswordHash)) {
		l.fault("user.password-hash", "is not a crypt(3) hash",
			"make one with `openssl passwd -6`; never give the password itself")
	}
}
