//go:build linux

package storage

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/coreos/go-systemd/v22/unit"
	"gopkg.in/yaml.v3"

	"github.com/prole-image/prole-image/internal/node/storage/blockdev"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/paths"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

// Beside k3s's own directories, the data disk holds those of storage.paths, of K3sPaths and of paths.VolumeDirs. One
// that it has is bound for good, whatever a later config says, or dropping a line would hide the volumes there.

var sqliteFile = regexp.MustCompile(`^sqlite://(?:file:)?(/[^?]*)`)

func K3sPaths(layers ...config.K3sKeys) (dirs []string) {
	for _, keys := range layers {
		named := slices.Concat(keys["default-local-storage-path"].Items, keys["etcd-snapshot-dir"].Items)
		for _, endpoint := range keys["datastore-endpoint"].Items {
			// A relative path is within k3s's own directory.
			if file := sqliteFile.FindStringSubmatch(endpoint); file != nil {
				named = append(named, filepath.Dir(file[1]))
			}
		}
		for _, dir := range slices.Concat(named, keys.Flag("kubelet-arg", "root-dir")) {
			if dir != "" {
				dirs = append(dirs, filepath.Join("/", dir)) // k3s runs in /
			}
		}
	}
	return dirs
}

// configured lists the directories that the config or a drop-in of k3s names. at says where a path can be read.
func (g guard) configured(at func(path string) string) ([]string, error) {
	settings, err := ReadSettings(g.host.path(at(settingsDir + "/k3s/config.yaml.d")))
	return slices.Concat(g.host.cfg.Paths, K3sPaths(settings...)), err
}

// ReadSettings reads the YAML files in a directory of k3s's settings, if it exists.
func ReadSettings(dir string) (settings []config.K3sKeys, _ error) {
	entries, err := os.ReadDir(dir)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	for _, e := range entries {
		if ext := strings.ToLower(filepath.Ext(e.Name())); e.IsDir() || ext != ".yaml" && ext != ".yml" {
			continue
		}
		text, err := os.ReadFile(filepath.Join(dir, e.Name()))
		if err != nil {
			return nil, err
		}
		settings = append(settings, settingsIn(text)...)
	}
	return settings, nil
}

// settingsIn reads a drop-in key by key, since k3s accepts a key twice. What cannot be read is for k3s to refuse.
func settingsIn(dropIn []byte) (settings []config.K3sKeys) {
	var document yaml.Node
	if yaml.Unmarshal(dropIn, &document) != nil || len(document.Content) == 0 {
		return nil
	}
	for pair := range slices.Chunk(document.Content[0].Content, 2) {
		var value config.K3sValue
		if len(pair) == 2 && pair[1].Decode(&value) == nil {
			settings = append(settings, config.K3sKeys{pair[0].Value: value})
		}
	}
	return settings
}

func bindOf(dir string) paths.Bind {
	return paths.Bind{Source: paths.MovedDir + "/" + unit.UnitNamePathEscape(dir), Target: dir}
}

// Moved lists the further directories that the data disk of the system at root has, parents first.
func Moved(root string) (binds []paths.Bind, _ error) {
	entries, err := os.ReadDir(filepath.Join(root, paths.MovedDir))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	for _, e := range entries {
		if dir := filepath.Clean(unit.UnitNamePathUnescape(e.Name())); e.IsDir() && paths.Movable(dir) {
			binds = append(binds, bindOf(dir))
		}
	}
	return binds, nil
}

// boundDirs lists where those are mounted. It needs only the mount table, so it also serves for a disk that is gone.
func boundDirs(sys *blockdev.System) (dirs []string) {
	for _, mount := range sys.Mounts() {
		if strings.HasSuffix(mount.Root, strings.TrimPrefix(bindOf(mount.Mountpoint).Source, paths.DataMount)) {
			dirs = append(dirs, mount.Mountpoint)
		}
	}
	return dirs
}

// placing says what is to be done about a further directory.
type placing int

const (
	// leftAlone stays where it is, and has to pass the guard there.
	leftAlone placing = iota
	// ownersMount stays too, as it lies on a mount of fstab or storage.mounts.
	ownersMount
	// unmoved belongs on the data disk, which does not have it yet.
	unmoved
	// unbound is on the data disk, and is not mounted.
	unbound
)

type further struct {
	paths.Bind
	placing placing
	// named is false for one of paths.VolumeDirs, and for one that only the disk remembers.
	named bool
	// under is the mount point, for an ownersMount.
	under string
}

// furthers lists the further directories, parents first.
func (g guard) furthers(sys *blockdev.System, saved BootRecord) (all []further, _ error) {
	named, err := g.configured(func(path string) string { return sourceIn(paths.Binds, path) })
	moved, movedErr := Moved(g.host.Root)
	system, systemErr := systemMounts(g.host.Root)
	if err := errors.Join(err, movedErr, systemErr); err != nil {
		return nil, err
	}
	var owners []string
	for _, s := range system {
		if sourceIn(paths.Binds, s.point) == s.point && s.point != "/" && !onBootDisk(sys, s.point, true) {
			owners = append(owners, s.point)
		}
	}
	for _, required := range g.host.cfg.Mounts {
		owners = append(owners, required.Path)
	}
	dirs := slices.Concat(named, paths.VolumeDirs)
	for _, b := range moved {
		dirs = append(dirs, b.Target)
	}
	isNamed := map[string]bool{}
	for i, dir := range dirs {
		dirs[i], err = sys.Resolve(dir)
		if err != nil {
			return nil, err
		}
		isNamed[dirs[i]] = isNamed[dirs[i]] || i < len(named)
	}
	slices.Sort(dirs)
	bound := boundDirs(sys)
	for _, dir := range slices.Compact(dirs) {
		f := further{Bind: bindOf(dir), placing: leftAlone, named: isNamed[dir]}
		covers := func(parent further) bool { return parent.placing >= unmoved && blockdev.Within(dir, parent.Target) }
		_, mounted := sys.MountedAt(dir)
		switch owner := slices.IndexFunc(owners, func(point string) bool { return blockdev.Within(dir, point) }); {
		case owner >= 0:
			f.placing, f.under = ownersMount, owners[owner]
		case mounted || slices.Contains(bound, dir):
		case slices.Contains(moved, f.Bind):
			f.placing = unbound
		case slices.ContainsFunc(all, covers):
			continue
		case !saved.OnRoot && paths.Movable(dir) && onBootDisk(sys, dir, false):
			f.placing = unmoved
		}
		all = append(all, f)
	}
	return all, nil
}

// onBootDisk reports whether path is on the disk that root is on, and if asked, also a mount point.
func onBootDisk(sys *blockdev.System, path string, mountPoint bool) bool {
	if _, mounted := sys.MountedAt(path); mountPoint && !mounted || blockdev.Within(path, paths.DataMount) {
		return false
	}
	return sys.Follow(path)[0].Name == sys.Follow("/")[0].Name
}

// checkPaths is the guard of the further directories. One that awaits MovePaths passes, since k3s has run with it so.
func (g guard) checkPaths(sys *blockdev.System, saved BootRecord) error {
	all, err := g.furthers(sys, saved)
	if err != nil {
		return err
	}
	for _, f := range all {
		_, ownerMounted := sys.MountedAt(f.under)
		switch {
		case f.placing == unmoved:
		case f.placing == unbound:
			return reason.MountMissing.Errorf("%s is not mounted from the data disk.", f.Target)
		case f.placing == ownersMount && !ownerMounted:
			return reason.MountMissing.Errorf("Nothing is mounted at %s, which holds %s.", f.under, f.Target)
		case !f.named && !sys.Holding(f.Target).MayHang() && g.host.absent(f.Target):
		default:
			if err := g.checkPath(sys, f.Target); err != nil {
				return err
			}
		}
	}
	return nil
}
