// Package cloudinit plans how a base's cloud-init lives beside the node. It keeps
// running, because some bases need it to grow root, but finds its seed at once
// and leaves the hostname, the user and the network alone.
package cloudinit

import (
	"fmt"
	"path"

	"github.com/prole-image/prole-image/internal/provision/draft"
	"github.com/prole-image/prole-image/internal/provision/record"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/plan"
)

const (
	// dropIn sorts after the vendors' 99_ files, and the last file wins.
	dropIn   = "/etc/cloud/cloud.cfg.d/zz-prole.cfg"
	seedDir  = "/var/lib/cloud/seed/nocloud"
	disabled = "/etc/cloud/cloud-init.disabled"
	// noUserData is the seed where the config has none.
	noUserData = "#cloud-config\n{}\n"
)

// Options is what Plan needs to know of the build.
type Options struct {
	User config.User
	// UserData is the path of the user's own user-data, if any, and Content what it holds.
	UserData string
	Content  []byte
	// BootDir is where the FAT partition is mounted, if there is one.
	BootDir string
	// OwnNetwork says that the build has configured the network, so cloud-init must not.
	OwnNetwork bool
}

// Plan configures and seeds cloud-init, where the base has it.
func Plan(tree plan.Tree, o Options) (changes []plan.Change, warnings []string) {
	if !draft.Exists(tree, "/usr/bin/cloud-init", "/etc/cloud/cloud.cfg") {
		if o.UserData != "" {
			warnings = append(warnings, fmt.Sprintf("the base has no cloud-init, so %s is left out", o.UserData))
		}
		return nil, warnings
	}
	const why = "cloud-init's seed"
	// A seed on FAT overrides one on ext4, and stays in use unless the config names user-data.
	bootSeed := o.UserData == "" && o.BootDir != "" &&
		draft.Exists(tree, path.Join(o.BootDir, "user-data")) && draft.Exists(tree, path.Join(o.BootDir, "meta-data"))
	changes = append(changes,
		plan.Write(dropIn, settings(o, bootSeed), "cloud-init keeps our hostname, user and network"),
		plan.Write(seedDir+"/meta-data", []byte("instance-id: prole\ndsmode: local\n"), why))

	userData := plan.WriteSecret(seedDir+"/user-data", []byte(noUserData), why)
	switch {
	case o.UserData != "":
		userData.Data, userData.Why = o.Content, "your cloud-init user-data"
		changes = append(changes, userData, plan.Remove(disabled, userData.Why))
	case !draft.Exists(tree, userData.Path):
		changes = append(changes, userData)
	}
	return changes, warnings
}

// Seeded reports whether Plan has found cloud-init in a system, and the user-data that the config gave it then.
func Seeded(tree plan.Tree) (found bool, userData []byte, _ error) {
	built, err := record.Read(tree)
	if err != nil {
		return false, nil, err
	}
	if _, ours := built.Files[seedDir+"/user-data"]; ours {
		userData, _ = tree.ReadFile(draft.Name(seedDir + "/user-data")) // `cloud-init clean --seed` deletes it
	}
	if string(userData) == noUserData {
		userData = nil
	}
	return draft.Exists(tree, dropIn), userData, nil
}

// settings is written by hand because ds-identify, a shell script, reads
// datasource_list only when it is on one line.
func settings(o Options, bootSeed bool) []byte {
	text := fmt.Appendf(nil, `# Written by prole-image.
datasource_list: [NoCloud, None]
preserve_hostname: true
manage_etc_hosts: false
ssh_deletekeys: false
users: []
system_info:
  default_user:
    name: %q
    lock_passwd: %t
`, o.User.Name, o.User.PasswordHash == "")
	if o.OwnNetwork {
		text = append(text, "network:\n  config: disabled\n"...)
	}
	if !bootSeed {
		text = append(text, "datasource:\n  NoCloud:\n    fs_label: null\n    seedfrom: null\n"...)
	}
	return text
}
