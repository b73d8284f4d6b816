package k3s

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/prole-image/prole-image/internal/lib/atomicfile"
	"github.com/prole-image/prole-image/internal/lib/filesum"
	"github.com/prole-image/prole-image/internal/shared/k3srelease"
	"github.com/prole-image/prole-image/internal/shared/paths"
)

// keptBinary is the last-run k3s, on the data disk, with its checksum beside it.
const (
	keptBinary = paths.NodeDir + "/k3s"
	keptSum    = keptBinary + ".sha256"
	// ranFile has the newest version that the node's data has been given to, also if the copy is damaged.
	ranFile = keptBinary + ".version"
	// syncedMark exists on a boot disk that has been synced since it was flashed.
	syncedMark = paths.BootDiskDir + "/k3s-synced"
)

// ErrNoBinary means that neither the boot disk nor the data disk has a k3s that works.
var ErrNoBinary = errors.New("neither the boot disk nor the data disk has one that runs")

// ErrOlder means that the only k3s that works is older than one that has had the node's data.
var ErrOlder = errors.New("the boot disk's k3s is older than the node's data")

// Ran is the newest version that Remember was given since the last Replace, or "".
func (b Binary) Ran() string { return b.in.readLine(ranFile) }

// Remember keeps Sync from taking a k3s that is older than version.
func (b Binary) Remember(version string) error {
	if ran := b.Ran(); ran == version || isOlder(version, ran) {
		return nil
	}
	_, err := atomicfile.Write(b.in.path(ranFile), []byte(version+"\n"), 0o600)
	return err
}

// isOlder is false unless both are releases.
func isOlder(version, than string) bool {
	v, errV := k3srelease.ParseVersion(version)
	w, errW := k3srelease.ParseVersion(than)
	return errV == nil && errW == nil && v.Compare(w) < 0
}

// KeptSum is the checksum of the data disk's k3s, or "".
func (b Binary) KeptSum() string { return b.in.readLine(keptSum) }

func (b Binary) KeptPath() string { return b.in.path(keptBinary) }

// Replace installs the k3s that save writes to a path, provided that it runs.
func (b Binary) Replace(ctx context.Context, save func(path string) error) error {
	fresh := b.in.path(filepath.Dir(keptBinary), "new", "k3s")
	if err := atomicfile.MkdirAll(filepath.Dir(fresh), 0o700); err != nil {
		return err
	}
	defer os.RemoveAll(filepath.Dir(fresh))
	if err := save(fresh); err != nil {
		return err
	}
	if _, err := b.versionOf(ctx, fresh); err != nil {
		return err
	}
	// With no checksum on the data disk, Sync lets the boot disk win.
	if err := b.remove(keptSum); err != nil {
		return err
	}
	if err := copyFile(fresh, b.in.path(paths.K3sBinary), 0o755); err != nil {
		return err
	}
	return b.remove(ranFile)
}

func (b Binary) remove(file string) error {
	if err := os.Remove(b.in.path(file)); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}

// Sync makes the boot disk and the data disk hold the same k3s, and reports
// whether it had to replace the boot disk's. flashed is the checksum that the image
// came with. The data disk wins over a boot disk that is freshly flashed, older or damaged;
// a boot disk whose k3s was replaced, as an upgrade does it, wins over the data disk.
//
// The two copies share a modification time, so unless verify is set a healthy
// node reads neither. Damage changes a file's bytes but not its time.
func (b Binary) Sync(ctx context.Context, flashed string, verify bool) (restored bool, err error) {
	// On a boot disk in use, the version that it came with is an upgrade like any other.
	if b.in.exists(syncedMark) {
		return b.reconcile(ctx, "", verify)
	}
	restored, err = b.reconcile(ctx, flashed, verify)
	if err == nil && sameStamp(b.in.path(paths.K3sBinary), b.in.path(keptBinary)) {
		// A boot disk that takes no write takes no upgrade either.
		_, _ = atomicfile.Write(b.in.path(syncedMark), nil, 0o644)
	}
	return restored, err
}

func (b Binary) reconcile(ctx context.Context, flashed string, verify bool) (restored bool, err error) {
	boot, kept := b.in.path(paths.K3sBinary), b.in.path(keptBinary)
	recorded := b.KeptSum()
	untouched := sameStamp(boot, kept)
	if untouched && recorded != "" && !verify {
		return false, nil
	}
	bootSum := checksum(boot)
	keptGood := recorded != "" && checksum(kept) == recorded
	switch {
	case keptGood && bootSum == recorded:
		return false, copyStamp(boot, kept)
	case keptGood && (bootSum == flashed && flashed != "" || untouched):
		return true, copyFile(kept, boot, 0o755)
	case keptGood && justWritten(boot):
		return false, nil // an upgrade may be halfway through its copy
	}
	if unfit := b.check(ctx); unfit != nil && keptGood {
		return true, copyFile(kept, boot, 0o755)
	} else if unfit != nil {
		return false, unfit
	}
	if err := b.remove(keptSum); err != nil {
		return false, err
	}
	if err := copyFile(boot, kept, 0o755); err != nil {
		return false, err
	}
	_, err = atomicfile.Write(b.in.path(keptSum), []byte(bootSum+"\n"), 0o600)
	return false, err
}

// Stage copies the boot disk's k3s to a data disk that has none, and returns its checksum. That stays without
// effect until Keep, so a machine that never joins is not held to this version when it is flashed again.
func (b Binary) Stage() (sum string, _ error) {
	boot := b.in.path(paths.K3sBinary)
	return checksum(boot), copyFile(boot, b.KeptPath(), 0o755)
}

// Keep spares Sync the work of Stage, unless either copy has changed since.
func (b Binary) Keep(sum string) error {
	if b.KeptSum() != "" || !sameStamp(b.in.path(paths.K3sBinary), b.KeptPath()) {
		return nil
	}
	_, err := atomicfile.Write(b.in.path(keptSum), []byte(sum+"\n"), 0o600)
	return err
}

// check says why the boot disk's k3s must not be started.
func (b Binary) check(ctx context.Context) error {
	switch version, err := b.Version(ctx); {
	case err != nil:
		return ErrNoBinary
	case isOlder(version, b.Ran()):
		return ErrOlder
	}
	return nil
}

// Version asks the boot disk's binary. Call it only with the data disk mounted: k3s may unpack itself.
func (b Binary) Version(ctx context.Context) (string, error) {
	return b.versionOf(ctx, b.in.path(paths.K3sBinary))
}

func (b Binary) versionOf(ctx context.Context, binary string) (string, error) {
	ctx, cancel := context.WithTimeout(ctx, 2*time.Minute)
	defer cancel()
	out, err := b.in.Run(ctx, binary, "--version")
	if err != nil {
		return "", err
	}
	if words := strings.Fields(string(out)); len(words) >= 3 && words[1] == "version" {
		return words[2], nil
	}
	return "", fmt.Errorf("%s --version printed %.80q", binary, out)
}

// checksum is empty for a file that cannot be read.
func checksum(path string) string {
	sum, _ := filesum.Of(path)
	return sum
}

func justWritten(path string) bool {
	info, err := os.Stat(path)
	return err == nil && time.Since(info.ModTime()).Abs() < 10*time.Second
}

func sameStamp(a, b string) bool {
	x, errA := os.Stat(a)
	y, errB := os.Stat(b)
	return errA == nil && errB == nil && x.Size() == y.Size() && x.ModTime().Unix() == y.ModTime().Unix()
}

func copyStamp(from, to string) error {
	info, err := os.Stat(from)
	if err != nil || sameStamp(from, to) {
		return err
	}
	return os.Chtimes(to, time.Time{}, info.ModTime())
}

func copyFile(from, to string, perm fs.FileMode) error {
	f, err := os.Open(from)
	if err != nil {
		return err
	}
	defer f.Close()
	if err := atomicfile.Copy(to, f, perm); err != nil {
		return err
	}
	return copyStamp(from, to)
}
