// Package account plans the image's logins: one user with SSH keys and sudo,
// and no password that came with the base.
package account

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"path"
	"slices"
	"strconv"
	"strings"

	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/provision/draft"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/manifest"
	"github.com/prole-image/prole-image/internal/shared/plan"
)

// The ID ranges of Debian's adduser.
const (
	firstSystemID = 100
	firstUserID   = 1000
	lastUserID    = 59999
)

// userGroups are joined where the base has them; adm reads the journal, and
// video lets vcgencmd run on a Pi.
var userGroups = []string{"adm", "sudo", "video", manifest.KubeconfigGroup}

// LockPasswords erases every password in the base, an empty one too, since every
// machine would share it. It returns the accounts that a password used to open.
func LockPasswords(tree plan.Tree) (changes []plan.Change, locked []string, err error) {
	const why = "no password of the base survives"
	db, err := readDatabase(tree)
	if err != nil {
		return nil, nil, err
	}
	for _, t := range []*table{db.passwd, db.shadow} {
		for _, row := range t.rows() {
			password := row[fieldPassword]
			if password == "x" || password != "" && strings.Trim(password, "!*") == "" {
				continue
			}
			if !strings.HasPrefix(password, "!") && !strings.HasPrefix(password, "*") {
				locked = append(locked, row[fieldName])
			}
			t.set(row, fieldPassword, "!")
		}
	}
	changes = db.changes(tree, why)
	for _, t := range []*table{db.passwd, db.shadow} {
		if t.changed {
			backup := path.Base(t.path) + ".bak"
			changes = append(changes, plan.Remove(t.path+"-", why), plan.Remove("/var/backups/"+backup, why))
		}
	}
	return changes, locked, nil
}

// Plan adds user, or takes over the base's account of that name.
func Plan(tree plan.Tree, user config.User) ([]plan.Change, error) {
	why := "user " + user.Name
	db, err := readDatabase(tree)
	if err != nil {
		return nil, err
	}
	if _, err := db.ensureGroup(manifest.KubeconfigGroup, firstUserID-1, firstSystemID); err != nil {
		return nil, err
	}
	owner, err := db.ensureUser(user, loginShell(tree))
	if err != nil {
		return nil, err
	}
	for _, group := range userGroups {
		db.group.addMember(group, user.Name)
		db.gshadow.addMember(group, user.Name)
	}
	home, err := makeHome(tree, owner, why)
	if err != nil {
		return nil, err
	}
	keys, err := authorize(tree, owner, user.SSHKeys)
	if err != nil {
		return nil, err
	}
	// The last matching rule wins, hence the file's name.
	rule := user.Name + " ALL=(ALL:ALL) NOPASSWD: ALL\n"
	sudo := plan.Write("/etc/sudoers.d/zz-prole", []byte(rule), "sudo for "+user.Name)
	sudo.Mode = 0o440
	return slices.Concat(plan.Last(db.changes(tree, why)...), plan.Last(home...), keys, []plan.Change{sudo}), nil
}

func loginShell(tree plan.Tree) string {
	if draft.Exists(tree, "/bin/bash", "/usr/bin/bash") {
		return "/bin/bash"
	}
	return "/bin/sh"
}

// ensureGroup returns the ID of a group, which it adds with the first free ID if need be.
func (db *database) ensureGroup(name string, firstID, lastID int) (int, error) {
	if row := db.group.find(name); row != nil {
		return db.group.number(row, fieldID)
	}
	gid, err := db.group.freeID(firstID, lastID)
	if err != nil {
		return 0, err
	}
	db.group.put(name, "x", strconv.Itoa(gid), "")
	db.gshadow.put(name, "!", "", "")
	return gid, nil
}

func (db *database) ensureUser(user config.User, shell string) (Owner, error) {
	if db.passwd.find(user.Name) == nil {
		uid, err := db.passwd.freeID(firstUserID, lastUserID)
		if err != nil {
			return Owner{}, err
		}
		// Ubuntu has a group "admin" already; the user of that name then joins it.
		gid, err := db.ensureGroup(user.Name, uid, lastUserID)
		if err != nil {
			return Owner{}, err
		}
		db.passwd.put(user.Name, "x", strconv.Itoa(uid), strconv.Itoa(gid), "", "/home/"+user.Name, shell)
	}
	row := db.passwd.find(user.Name)
	owner, err := db.owner(row)
	if err != nil {
		return Owner{}, err
	}
	if owner.UID < firstUserID || owner.UID > lastUserID || !path.IsAbs(owner.Home) || owner.Home == "/" {
		err := fmt.Errorf("add user %s: the base has a system account of that name (UID %d)", user.Name, owner.UID)
		return Owner{}, hint.Usage(hint.With(err, "choose another user.name in the config"))
	}
	if slices.Contains([]string{".", "nologin", "false"}, path.Base(row[fieldShell])) {
		db.passwd.set(row, fieldShell, shell)
	}
	db.passwd.set(row, fieldPassword, "x")
	// "*" matches no password, but unlike "!" does not make an sshd without PAM
	// refuse keys too. The empty dates turn expiry off, for a clock that may be wrong.
	db.shadow.put(user.Name, cmp.Or(string(user.PasswordHash), "*"), "", "", "", "", "", "", "")
	return owner, nil
}

// Withdraw takes keys from a user, if the system has that user.
func Withdraw(tree plan.Tree, user string, keys []string) ([]plan.Change, error) {
	owner, unknown := Lookup(tree, user)
	if gone := unknown != nil || !draft.Exists(tree, owner.AuthorizedKeys()); gone {
		return nil, nil
	}
	text, err := draft.ReadText(tree, owner.AuthorizedKeys())
	if err != nil {
		return nil, err
	}
	withdrawn := func(line string) bool { return slices.Contains(keys, strings.TrimSpace(line)) }
	text = strings.Join(slices.DeleteFunc(slices.Collect(strings.Lines(text)), withdrawn), "")
	return []plan.Change{draft.Rewrite(tree, owner.AuthorizedKeys(), []byte(text), "SSH keys")}, nil
}

// makeHome creates a missing home from /etc/skel.
func makeHome(tree plan.Tree, owner Owner, why string) ([]plan.Change, error) {
	const skel = "etc/skel"
	if draft.Exists(tree, owner.Home) {
		return nil, nil
	}
	changes := []plan.Change{owner.Own(plan.Mkdir(owner.Home, 0o700, why))}
	if !draft.Exists(tree, skel) {
		return changes, nil
	}
	err := fs.WalkDir(tree, skel, func(name string, entry fs.DirEntry, err error) error {
		if err != nil || name == skel {
			return err
		}
		info, err := entry.Info()
		if err != nil {
			return err
		}
		c := plan.Mkdir(owner.Home+strings.TrimPrefix(name, skel), info.Mode().Perm(), why)
		switch {
		case info.Mode().IsRegular():
			c.Op = plan.OpWrite
			c.Data, err = tree.ReadFile(name)
		case info.Mode()&fs.ModeSymlink != 0:
			c.Op = plan.OpSymlink
			c.Target, err = tree.ReadLink(name)
		}
		changes = append(changes, owner.Own(c))
		return err
	})
	return changes, err
}

// authorize adds keys to those that the account has already.
func authorize(tree plan.Tree, owner Owner, keys []string) ([]plan.Change, error) {
	const why = "SSH keys"
	if len(keys) == 0 {
		return nil, nil
	}
	file := owner.AuthorizedKeys()
	text, err := draft.ReadText(tree, file)
	if err != nil {
		return nil, err
	}
	lines := strings.FieldsFunc(text, func(r rune) bool { return r == '\n' })
	for _, key := range keys {
		if !slices.Contains(lines, key) {
			lines = append(lines, key)
		}
	}
	write := plan.Write(file, []byte(strings.Join(lines, "\n")+"\n"), why)
	write.Mode = 0o600
	return []plan.Change{owner.Own(plan.Mkdir(path.Dir(file), 0o700, why)), owner.Own(write)}, nil
}

// Owner is an account of the image, with a group.
type Owner struct {
	UID, GID int
	// Home is empty for an owner given by number.
	Home string
}

func (o Owner) Own(c plan.Change) plan.Change {
	c.UID, c.GID = o.UID, o.GID
	return c
}

// AuthorizedKeys is the file of SSH keys that may log in as o.
func (o Owner) AuthorizedKeys() string { return path.Join(o.Home, ".ssh/authorized_keys") }

// Homes returns patterns for the home directories: of accounts, of deleted ones, and the skeleton of new ones.
func Homes(tree plan.Tree) ([]string, error) {
	db, err := readDatabase(tree)
	if err != nil {
		return nil, err
	}
	homes := []string{"/root", "/home/*", "/etc/skel"}
	for _, row := range db.passwd.rows() {
		if home := row[fieldHome]; path.IsAbs(home) {
			homes = append(homes, home)
		}
	}
	return homes, nil
}

// Lookup finds "user" or "user:group" in tree. Either may be a number.
func Lookup(tree plan.Tree, spec string) (Owner, error) {
	db, err := readDatabase(tree)
	if err != nil {
		return Owner{}, err
	}
	user, group, _ := strings.Cut(spec, ":")
	var owner Owner
	if id, notNumber := strconv.ParseUint(user, 10, 31); notNumber == nil {
		owner = Owner{UID: int(id), GID: int(id)}
	} else if row := db.passwd.find(user); row == nil {
		return Owner{}, fmt.Errorf("the image has no user %q", user)
	} else {
		owner, err = db.owner(row)
	}
	if err != nil {
		return Owner{}, err
	}
	if id, notNumber := strconv.ParseUint(group, 10, 31); notNumber == nil {
		owner.GID = int(id)
	} else if row := db.group.find(group); row != nil {
		owner.GID, err = db.group.number(row, fieldID)
	} else if group != "" {
		err = fmt.Errorf("the image has no group %q", group)
	}
	return owner, err
}

func (db *database) owner(row []string) (Owner, error) {
	uid, uidErr := db.passwd.number(row, fieldID)
	gid, gidErr := db.passwd.number(row, fieldGID)
	return Owner{UID: uid, GID: gid, Home: row[fieldHome]}, errors.Join(uidErr, gidErr)
}
