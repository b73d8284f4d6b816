package flash

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"syscall"
	"time"
	"unsafe"

	"github.com/prole-image/prole-image/internal/lib/hint"
)

// Target is a disk that has passed every check. Nothing else can mount it until it is closed.
type Target struct {
	Disk
	// Volumes is what will be erased, as far as it is recognised.
	Volumes []Volume
	// Name is for the machine that boots it. It needs config.CheckName and the image's CheckNameable.
	Name string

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
				"check that it is the right disk; to erase it, add --erase-data")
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

const (
	// callTimeout is how long one read, write or sync may take. Some fake cards
	// hang at their real end, and would hold up the other targets for ever.
	callTimeout = 3 * time.Minute
	// probeSize is the unit in which a target's old content is read.
	probeSize = 64 << 10
)

// Medium is an open disk or file. Places and lengths are in whole sectors, and memory is aligned.
type Medium interface {
	io.ReaderAt
	io.WriterAt
	// Sync returns once the medium has all that was written.
	Sync() error
	// Forget makes the next reads come from the medium, and from no cache of this computer's.
	Forget() error
	// Release closes the medium. If it was flashed, the system is told so.
	Release(flashed bool) error
}

// Wrap puts something between a target and its medium, such as a model of a slow or faulty card.
func (t *Target) Wrap(wrap func(Medium) Medium) { t.device.medium = wrap(t.device.medium) }

// device is a medium whose calls end in bounded time, with errors in the user's terms.
type device struct {
	medium Medium
	// size is in whole sectors.
	size int64
	// hung is the error of a call that has not returned, and so of all later ones.
	hung error
}

func (d *device) write(p []byte, at int64) error {
	return d.call(fmt.Sprint("write at offset ", at), func() error { _, err := d.medium.WriteAt(p, at); return err })
}

func (d *device) read(p []byte, at int64) error {
	return d.call(fmt.Sprint("read at offset ", at), func() error { _, err := d.medium.ReadAt(p, at); return err })
}

func (d *device) sync() error   { return d.call("finish writing", d.medium.Sync) }
func (d *device) forget() error { return d.call("empty the cache", d.medium.Forget) }

func (d *device) call(action string, f func() error) error {
	if d.hung != nil {
		return d.hung
	}
	result := make(chan error, 1)
	go func() { result <- f() }()
	select {
	case <-time.After(callTimeout):
		d.hung = hint.With(fmt.Errorf("%s: no answer for %.0f minutes", action, callTimeout.Minutes()),
			"unplug it; "+suspectFake)
		return d.hung
	case err := <-result:
		if err == nil {
			return nil
		}
		return hint.With(fmt.Errorf("%s: %w", action, hint.Cause(err)), "%s", remedy(err))
	}
}

func remedy(err error) string {
	switch {
	case errors.Is(err, syscall.ENOSPC), errors.Is(err, syscall.EDQUOT):
		return "if it is a sparse file, free some space beside it; if it is a card, check that it is still plugged in"
	case errors.Is(err, syscall.EROFS), errors.Is(err, syscall.EPERM):
		return unlockIt
	}
	return "check that it is still plugged in; if it is, " + suspectLink
}

// sample returns the start of the disk, which tells one card from another.
func (d *device) sample() ([]byte, error) {
	p := aligned(int(min(edge, d.size)))
	return p, d.read(p, 0)
}

// volumes fails on any error of reading, since that could hide a node.
func (d *device) volumes() ([]Volume, error) {
	r := &prober{device: d, buf: aligned(probeSize)}
	volumes, err := readVolumes(io.NewSectionReader(r, 0, d.size))
	return volumes, cmp.Or(r.err, err)
}

// prober takes reads of any place and length. It holds on to the last stretch
// read, as filesystems are probed in many small steps.
type prober struct {
	device *device
	buf    []byte
	held   span
	err    error
}

func (r *prober) ReadAt(p []byte, at int64) (n int, err error) {
	for n < len(p) {
		next := at + int64(n)
		if next < r.held.start || next >= r.held.end {
			start := roundDown(next, probeSize)
			wanted := span{start, min(start+probeSize, r.device.size)}
			r.held = span{}
			if err := r.device.read(r.buf[:wanted.length()], start); err != nil {
				r.err = err
				return n, err
			}
			r.held = wanted
		}
		n += copy(p[n:], r.buf[next-r.held.start:r.held.length()])
	}
	return n, nil
}

// aligned returns zeroed memory that direct I/O accepts.
func aligned(n int) []byte {
	buf := make([]byte, n+block)
	skip := int(-uintptr(unsafe.Pointer(unsafe.SliceData(buf))) % block)
	return buf[skip : skip+n : skip+n]
}

func alignedCopy(p []byte) []byte { return append(aligned(len(p))[:0], p...) }
