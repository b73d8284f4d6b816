package flash

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"syscall"
	"time"
	"unsafe"

	"github.com/prole-image/prole-image/internal/lib/hint"
)

const (
	// callTimeout is how long one read, write or sync may take. Some fake cards
	// hang at their real end, and would hold up the other targets for ever.
	callTimeout = 3 * time.Minute
	// probeSize is the unit in which a target's old content is read.
	probeSize = 64 << 10
)

// medium is an open disk or file. Places and lengths are in whole sectors, and memory is aligned.
type medium interface {
	io.ReaderAt
	io.WriterAt
	// Sync returns once the medium has all that was written.
	Sync() error
	// Forget makes the next reads come from the medium, and from no cache of this computer's.
	Forget() error
	// Release closes the medium. If it was flashed, the system is told so.
	Release(flashed bool) error
}

// device is a medium whose calls end in bounded time, with errors in the user's terms.
type device struct {
	medium medium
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
