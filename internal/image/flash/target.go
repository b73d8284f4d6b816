package flash

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"syscall"

	"github.com/prole-image/prole-image/internal/lib/hint"
)

// Target is a disk that has passed every check. Nothing else can mount it until it is closed.
type Target struct {
	Disk
	// Volumes is what will be erased, as far as it is recognised.
	Volumes []Volume

	device *device
	// identities are its node or file, and the file behind it.
	identities []fs.FileInfo
	// sample is how it started when Volumes was read.
	sample  []byte
	flashed bool
}

// OpenTargets opens the disks or regular files at paths. If any is refused, none
// is opened, and there is an error for each refusal. A node's data is refused unless eraseData is set.
func OpenTargets(ctx context.Context, image *Image, paths []string, eraseData bool) ([]*Target, []error) {
	return openTargets(ctx, thisSystem(), image, paths, eraseData)
}

func openTargets(ctx context.Context, sys system, image *Image, paths []string,
	eraseData bool) (targets []*Target, refusals []error) {
	for _, path := range paths {
		t, err := findTarget(ctx, sys, path)
		if err == nil {
			err = t.checkDistinct(image, targets)
		}
		if err == nil {
			err = t.refusal(image)
		}
		if err == nil {
			targets = append(targets, t)
			err = t.open(eraseData)
		}
		if err != nil {
			refusals = append(refusals, err)
		}
	}
	if refusals == nil {
		return targets, nil
	}
	for _, t := range targets {
		_ = t.Close()
	}
	return nil, refusals
}

func findTarget(ctx context.Context, sys system, path string) (*Target, error) {
	resolved, err := filepath.Abs(path)
	if err == nil {
		resolved, err = filepath.EvalSymlinks(resolved)
	}
	var info fs.FileInfo
	if err == nil {
		info, err = os.Stat(resolved)
	}
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return nil, hint.With(fmt.Errorf("%s does not exist", path), findIt)
	case err != nil:
		return nil, openError(path, err)
	case info.Mode().IsRegular() && filepath.Dir(resolved) == "/dev":
		return nil, hint.With(fmt.Errorf("%s is a plain file, which a mistyped command has probably left there", path),
			"remove it, and plug the card in again")
	case !info.Mode().IsRegular() && info.Mode()&fs.ModeDevice == 0:
		return nil, notADisk(path)
	}
	d, err := sys.describe(ctx, resolved, info)
	if err != nil {
		return nil, err
	}
	d.Path = path
	t := &Target{Disk: d, identities: []fs.FileInfo{info}}
	if d.backing != nil {
		t.identities = append(t.identities, d.backing)
	}
	return t, nil
}

func fileDisk(path string, info fs.FileInfo) Disk {
	return Disk{Model: "a file", Size: info.Size(), node: path}
}

func cannotTell(path string, err error) error {
	return fmt.Errorf("cannot tell what %s is, or whether it is in use: %w", path, err)
}

func notADisk(path string) error {
	return hint.With(fmt.Errorf("%s is neither a disk nor a regular file", path), findIt)
}

func (t *Target) is(file fs.FileInfo) bool {
	return slices.ContainsFunc(t.identities, func(id fs.FileInfo) bool { return os.SameFile(id, file) })
}

func (t *Target) checkDistinct(image *Image, others []*Target) error {
	if t.is(image.info) {
		return hint.With(fmt.Errorf("%s is the image itself", t.Path), "name the card after the image; "+findIt)
	}
	for _, other := range others {
		if other.node == t.node || slices.ContainsFunc(other.identities, t.is) {
			return hint.With(fmt.Errorf("%s and %s are the same disk", other.Path, t.Path), "name each disk once")
		}
	}
	return nil
}

func (t *Target) open(eraseData bool) error {
	m, err := openMedium(t.Disk, t.identities[0].Mode().IsRegular())
	if err != nil {
		return openError(t.Path, err)
	}
	t.device = &device{medium: m, size: roundDown(t.Size, sector)}
	t.sample, err = t.device.sample()
	if err == nil {
		t.Volumes, err = t.device.volumes()
	}
	if err != nil {
		return fmt.Errorf("see what %s holds: %w", t.Path, err)
	}
	for _, v := range t.Volumes {
		if v.Node != NoNode && !eraseData {
			return hint.With(fmt.Errorf("%s %s", t.Path, v.Node.Warning()),
				"check that it is the right disk; to erase the node, add --erase-data")
		}
	}
	return nil
}

func openError(path string, err error) error {
	failed := fmt.Errorf("open %s: %w", path, hint.Cause(err))
	switch {
	case errors.Is(err, syscall.EBUSY), errors.Is(err, syscall.EWOULDBLOCK), errors.Is(err, syscall.ETXTBSY):
		return hint.With(fmt.Errorf("%s is busy: it is mounted elsewhere, or another program has it", path),
			"if it is the right one, end that use and run this again")
	case errors.Is(err, fs.ErrPermission):
		return hint.With(failed, "run this with sudo")
	case errors.Is(err, syscall.EROFS):
		return hint.With(failed, "if it is a card, "+unlockIt)
	}
	return hint.With(failed, findIt)
}

// Close gives the disk back to the system, and ejects a card that has been flashed.
func (t *Target) Close() error {
	d := t.device
	t.device = nil
	// Closing what hangs would hang too.
	if d != nil && d.hung == nil {
		return d.medium.Release(t.flashed)
	}
	return nil
}
