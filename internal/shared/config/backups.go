package config

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/prole-image/prole-image/internal/shared/backup/seal"
	"github.com/prole-image/prole-image/internal/shared/paths"
)

// Backups has one server at a time write the file of `prole-image backup`.
type Backups struct {
	Every     time.Duration `yaml:"every" doc:"The time between two backups, such as 6h or 168h. Default: 24h."`
	Keep      int           `yaml:"keep" doc:"How many are kept. Default: 7."`
	To        string        `yaml:"to" need:"true" is:"path" doc:"The directory for them, on a mount of storage.mounts."`
	Recipient string        `yaml:"recipient" need:"true" doc:"The public key of age that they are encrypted to."`
}

// MountOf returns the required mount that a clean path lies on.
func (s Storage) MountOf(dir string) (found Mount, ok bool) {
	for _, m := range s.Mounts {
		if paths.Within(dir, m.Path) && len(m.Path) > len(found.Path) {
			found, ok = m, true
		}
	}
	return found, ok
}

func (l *loader) checkBackups(c *Config) {
	b := c.Backups
	if !l.given("backups.every") {
		b.Every = 24 * time.Hour
	} else if b.Every < time.Minute || b.Every > 365*24*time.Hour {
		l.fault("backups.every", b.Every.String()+" is out of range", "use between 1m and 8760h, such as 24h")
	}
	if !l.given("backups.keep") {
		b.Keep = 7
	} else if b.Keep < 1 {
		l.fault("backups.keep", "would leave no backup", "keep 1 or more")
	}
	// The text is never quoted, as it may be the private key.
	b.Recipient = strings.TrimSpace(b.Recipient)
	if _, err := seal.Recipients([]string{b.Recipient}); err != nil && l.given("backups.recipient") {
		l.fault("backups.recipient", "is not a public key of age, which begins with age1",
			"run `age-keygen -o key.txt`, give the public key that it prints, and keep key.txt away from the cluster")
	}
	switch {
	case c.External != nil:
		l.fault("backups", "cannot go with external, as only our own servers take them", "remove it")
	case len(c.K3s.Server["datastore-endpoint"].Items) > 0:
		l.fault("backups", "cannot hold the database of datastore-endpoint", "remove it, and use that database's tools")
	}
	b.To = l.nodePath("backups.to", b.To)
	if b.To != "" {
		l.checkBackupMounts(c)
	}
}

// checkBackupMounts wants the directory on every machine that may be a server, since any may have to write.
func (l *loader) checkBackupMounts(c *Config) {
	to := c.Backups.To
	check := func(key string, s Storage) {
		switch m, ok := s.MountOf(to); {
		case !ok:
			l.fault("backups.to", fmt.Sprintf("%s is on no mount of %s.mounts, so it would be on the boot disk",
				quote(to), key), "list its mount there, such as {path: /mnt/nas, device: \"nas:/export\"}")
		case slices.Contains(strings.Split(m.Options, ","), "ro"):
			l.fault("backups.to", fmt.Sprintf("%s is read-only in %s.mounts", m.Path, key), "drop its option ro")
		}
	}
	servers := 0
	for i, n := range c.Nodes {
		if n.Storage != nil && n.Role != RoleAgent {
			check(item("nodes", i)+".storage", *n.Storage)
		}
		if n.Storage != nil && n.Role == RoleServer {
			servers++
		}
	}
	if servers < c.Servers {
		check("storage", c.Storage)
	}
}
