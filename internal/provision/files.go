package provision

import (
	"cmp"
	"fmt"
	"io/fs"
	"path"
	"slices"
	"strconv"
	"strings"

	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/provision/account"
	"github.com/prole-image/prole-image/internal/provision/bootloader"
	"github.com/prole-image/prole-image/internal/provision/draft"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/plan"
)

// WhyFiles marks the changes that come from the config's files, whose content is never shown.
const WhyFiles = "files in the config"

func (p *planner) files() ([]plan.Change, error) {
	var changes []plan.Change
	for _, f := range p.Config.Files {
		more, err := p.file(f)
		if err != nil {
			return nil, hint.Usage(fmt.Errorf("add %s to the image: %w", f.Path, err))
		}
		changes = append(changes, more...)
		for _, mount := range p.Config.Storage.Mounts {
			if strings.HasPrefix(f.Path, mount.Path+"/") {
				p.warn(fmt.Sprintf("%s will be hidden once a node mounts %s", f.Path, mount.Path))
			}
		}
	}
	return changes, nil
}

func (p *planner) file(f config.File) ([]plan.Change, error) {
	if err := bootloader.CheckReplace(p.tree, p.Board, p.boot.Dir, f.Path); err != nil {
		return nil, err
	}
	owner, err := account.Lookup(p.tree, cmp.Or(f.Owner, "root"))
	if err != nil {
		return nil, hint.With(err, "give the owner as numbers, or name one that the base has")
	}
	mode, err := fileMode(f.Mode)
	if err != nil {
		return nil, err
	}
	c := plan.Write(f.Path, nil, WhyFiles)
	c.Source, c.Mode, c.Secret = f.Source, mode, mode&0o004 == 0
	if f.Source == "" {
		c.Data = []byte(f.Content)
	}
	if fat := p.boot.Dir; c.Secret && fat != "" && strings.HasPrefix(f.Path, fat+"/") {
		return nil, hint.With(fmt.Errorf("its mode is %s, but anyone can read the FAT partition at %s", f.Mode, fat),
			"put it elsewhere, or give it mode 0644 if it is no secret")
	}
	// A new directory in someone's home is theirs, or they could add nothing to it.
	changes := []plan.Change{owner.Own(c)}
	inHome := func(dir string) bool { return owner.Home != "" && strings.HasPrefix(dir, owner.Home+"/") }
	for dir := path.Dir(f.Path); inHome(dir) && !draft.Exists(p.tree, dir); dir = path.Dir(dir) {
		changes = append(changes, owner.Own(plan.Mkdir(dir, 0o755, WhyFiles)))
	}
	slices.Reverse(changes)
	return changes, nil
}

// refuseFiles fails if one of the config's files has the path of one of our changes, or one of the further paths.
func (p *planner) refuseFiles(ours []plan.Change, further ...string) error {
	for _, f := range p.Config.Files {
		planned := slices.ContainsFunc(ours, func(c plan.Change) bool { return c.Path == f.Path })
		if planned || slices.Contains(further, f.Path) {
			err := fmt.Errorf("add %s to the image: prole-image writes that file itself", f.Path)
			return hint.Usage(hint.With(err,
				"choose another path under files; a unit is changed with a drop-in, such as k3s.service.d/mine.conf"))
		}
	}
	return nil
}

func fileMode(octal string) (fs.FileMode, error) {
	bits, err := strconv.ParseUint(octal, 8, 12)
	mode := fs.FileMode(bits).Perm()
	for bit, flag := range map[uint64]fs.FileMode{0o4000: fs.ModeSetuid, 0o2000: fs.ModeSetgid, 0o1000: fs.ModeSticky} {
		if bits&bit != 0 {
			mode |= flag
		}
	}
	return mode, err
}
