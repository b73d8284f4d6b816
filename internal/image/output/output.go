// Package output turns a built disk image into the files that the user asked
// for: the image, raw or compressed, its block map and its checksum. They appear
// whole or not at all, readable by their owner alone, since an image holds a credential.
package output

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"sort"
	"strings"
	"syscall"

	"golang.org/x/sync/errgroup"

	"github.com/prole-image/prole-image/internal/lib/download"
	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/lib/sparse"
)

// Side files are named after the whole output name. That is the first place
// where bmaptool looks, and it keeps x.img and x.img.xz from sharing a map.
const (
	bmapSuffix = ".bmap"
	sumSuffix  = ".sha256"
)

// Output is an image under construction.
type Output struct {
	path    string
	format  format // nil for raw
	scratch *scratch
	raw     *os.File
}

// Create starts the image that will replace path: zstd if that ends in .zst,
// xz if in .xz, and else raw. The caller defers Discard.
func Create(path string) (*Output, error) {
	o := &Output{path: path}
	switch strings.ToLower(filepath.Ext(path)) {
	case ".zst":
		o.format = zstdFormat{}
	case ".xz":
		o.format = &xzFormat{}
	}
	for _, name := range []string{path, path + bmapSuffix, path + sumSuffix} {
		if err := checkTarget(name); err != nil {
			return nil, hint.Usage(err)
		}
	}
	var err error
	o.scratch, err = newScratch(path)
	if err != nil {
		return nil, o.explain(err)
	}
	o.raw, err = o.scratch.create("raw")
	if err != nil {
		o.scratch.remove()
		return nil, o.explain(err)
	}
	return o, nil
}

func checkTarget(path string) error {
	info, err := os.Stat(path)
	exists := err == nil
	switch {
	case path == "":
		return hint.With(errors.New("write the image: its name is empty"), "name a file, such as -o prole.img")
	case exists && info.IsDir(), os.IsPathSeparator(path[len(path)-1]):
		return hint.With(fmt.Errorf("write %s: it is a directory", path),
			"name a file, such as -o %s", filepath.Join(path, "prole.img"))
	// The name alone counts too: a card that is not plugged in has no device file.
	case exists && !info.Mode().IsRegular(), filepath.Dir(path) == "/dev", strings.HasPrefix(path, `\\.\`):
		return hint.With(fmt.Errorf("write %s: it is a device or pipe, not a file", path),
			"build to a file, then write that to the device with `prole-image flash IMAGE DEVICE`")
	}
	return nil
}

// File returns the raw image, empty at first, for the caller to fill and leave open.
func (o *Output) File() *os.File { return o.raw }

// Commit publishes the image and its side files. used says, in any order and
// alignment, which bytes must reach a disk; they make up the block map. progress
// may be nil. Whatever the result, Commit ends with Discard.
func (o *Output) Commit(ctx context.Context, used []sparse.Range, progress download.Progress) error {
	defer o.Discard()
	if err := o.commit(ctx, used, progress); err != nil {
		return o.explain(err)
	}
	return nil
}

// Discard removes all that is not published. It may be called more than once.
func (o *Output) Discard() {
	_ = o.raw.Close()
	o.scratch.remove()
}

func (o *Output) commit(ctx context.Context, used []sparse.Range, progress download.Progress) error {
	src, err := newSource(o.raw)
	if err != nil {
		return err
	}
	blocks, err := newBlockMap(src.size, used)
	if err != nil {
		return err
	}
	total := blocks.bytes()
	if o.format != nil {
		total += src.size
	}
	m := progress.Meter("Finishing "+o.path, total)
	defer m.Done()

	// Hashing takes the processor while syncing waits for the disk.
	image, sides := o.raw.Name(), map[string][]byte{}
	g, running := errgroup.WithContext(ctx)
	g.Go(func() error { return blocks.hash(running, src, m) })
	g.Go(func() (err error) {
		if o.format == nil {
			return o.raw.Sync()
		}
		image, sides[sumSuffix], err = o.compress(running, src, m)
		return err
	})
	if err := g.Wait(); err != nil {
		return err
	}
	if err := o.raw.Close(); err != nil {
		return err
	}
	sides[bmapSuffix] = blocks.xml()
	return o.scratch.publish(ctx, image, sides)
}

// compress returns the name of the compressed image, which is synced, and its checksum file.
func (o *Output) compress(ctx context.Context, src *source, m *download.Meter) (string, []byte, error) {
	f, err := o.scratch.create("compressed")
	if err != nil {
		return "", nil, err
	}
	defer f.Close()
	sum := sha256.New()
	if err := compress(ctx, io.MultiWriter(f, sum), src, o.format, m); err != nil {
		return "", nil, err
	}
	return f.Name(), checksumLine(sum.Sum(nil), filepath.Base(o.path)), errors.Join(f.Sync(), f.Close())
}

// checksumLine is what sha256sum prints, which marks a line whose name needed escaping.
func checksumLine(sum []byte, name string) []byte {
	if escaped := strings.NewReplacer(`\`, `\\`, "\n", `\n`, "\r", `\r`).Replace(name); escaped != name {
		return fmt.Appendf(nil, "\\%x  %s\n", sum, escaped)
	}
	return fmt.Appendf(nil, "%x  %s\n", sum, name)
}

// explain puts the output's name in place of a scratch file's, and adds the next step.
func (o *Output) explain(err error) error {
	if errno, ok := errors.AsType[syscall.Errno](err); ok {
		err = errno
	}
	err = fmt.Errorf("write %s: %w", o.path, err)
	dir := filepath.Dir(o.path)
	switch {
	case errors.Is(err, syscall.ENOSPC), errors.Is(err, syscall.EDQUOT):
		return hint.With(err, "free some space in %s, or build onto another disk with -o", dir)
	case errors.Is(err, fs.ErrNotExist):
		return hint.With(err, "create the directory %s, or choose another with -o", dir)
	case errors.Is(err, fs.ErrPermission), errors.Is(err, syscall.EROFS):
		return hint.With(err, "choose a directory that you may write to with -o")
	}
	return err
}

type source struct {
	file *os.File
	size int64
	data []sparse.Range // in order; all else is zero
}

func newSource(file *os.File) (*source, error) {
	info, err := file.Stat()
	if err != nil {
		return nil, err
	}
	s := &source{file: file, size: info.Size()}
	for start, end := range sparse.Data(file, 0, s.size) {
		s.data = sparse.Extend(s.data, start, end-start)
	}
	return s, nil
}

// within returns the data ranges that overlap r.
func (s *source) within(r sparse.Range) []sparse.Range {
	data := s.data[sort.Search(len(s.data), func(i int) bool { return s.data[i].End() > r.Offset }):]
	return data[:sort.Search(len(data), func(i int) bool { return data[i].Offset >= r.End() })]
}

func (s *source) isHole(r sparse.Range) bool { return len(s.within(r)) == 0 }

func (s *source) read(p []byte, offset int64) error {
	var filled int64
	for _, d := range s.within(sparse.Range{Offset: offset, Length: int64(len(p))}) {
		start, end := max(d.Offset-offset, 0), min(d.End()-offset, int64(len(p)))
		clear(p[filled:start])
		if _, err := s.file.ReadAt(p[start:end], offset+start); err != nil {
			return err
		}
		filled = end
	}
	clear(p[filled:])
	return nil
}
