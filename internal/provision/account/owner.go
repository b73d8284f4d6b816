package account

import (
	"errors"
	"fmt"
	"path"
	"strconv"
	"strings"

	"github.com/prole-image/prole-image/internal/shared/plan"
)

// Owner is an account of the image, with a group.
type Owner struct {
	UID, GID int
	// Home is empty for an owner given by number.
	Home string
}

// Own returns c with o as its owner.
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
