package config

import "slices"

// User is the login account, which may use sudo without a password.
type User struct {
	Name         string  `yaml:"name" is:"user" doc:"Default: admin."`
	SSHKeys      SSHKeys `yaml:"ssh-keys,omitempty" doc:"Public keys: each a line of authorized_keys, or {file: PATH} for all those in a file."`
	PasswordHash Secret  `yaml:"password-hash,omitempty" doc:"A crypt(3) hash for the console. Without it the password is locked."`
}

func (l *loader) checkUser(u *User) {
	if slices.Contains([]string{"root", "daemon", "bin", "sys", "nobody", "sshd"}, u.Name) {
		l.fault("user.name", u.Name+" is a system account", "choose another name; the user may use sudo")
	}
	if u.PasswordHash.Known() && !l.matches(`^\$[0-9a-z]+\$[./A-Za-z0-9$=,]{20,}$`, string(u.PasswordHash)) {
		l.fault("user.password-hash", "is not a crypt(3) hash",
			"make one with `openssl passwd -6`; never give the password itself")
	}
}
