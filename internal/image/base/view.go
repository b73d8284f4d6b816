package base

import (
	"context"
	"io"
	"slices"
	"sort"
	"sync"
)

const (
	// maxPart is the largest part that is worth decoding for the sake of a few bytes in it.
	maxPart = 4 << 20
	// keptParts is how many decoded parts a view holds on to for small reads.
	keptParts = 4
)

// View is Raw for an image that is read only once. One that was packed in small
// independent parts, as the builder's output is, is not unpacked: each read
// decodes and checks just the parts that it touches. Reads may be concurrent.
func (b *Base) View(ctx context.Context) (*io.SectionReader, error) {
	v := &view{format: b.format}
	// What cannot be indexed is left to the unpacker, which knows what to say about it.
	switch b.format {
	case "xz":
		v.parts = xzParts(b.file, b.size)
	case "zstd":
		v.parts = zstdParts(b.file, b.size)
	}
	if len(v.parts) > 0 {
		return io.NewSectionReader(v, 0, v.parts[len(v.parts)-1].end()), nil
	}
	raw, err := b.Raw(ctx)
	if err != nil {
		return nil, err
	}
	info, err := raw.Stat()
	if err != nil {
		return nil, b.failed(ctx, "read", err)
	}
	return io.NewSectionReader(raw, 0, info.Size()), nil
}

// part is a stretch of the image that can be decoded on its own.
type part struct {
	off, size int64
	// decode fills dst, which is of the part's size.
	decode func(dst []byte) error
}

func (p part) end() int64 { return p.off + p.size }

// view reads an image out of its packed parts.
type view struct {
	format string
	parts  []part

	mu   sync.Mutex
	kept []decodedPart // the most recently used is last
}

type decodedPart struct {
	off  int64
	data []byte
}

func (v *view) ReadAt(p []byte, off int64) (n int, err error) {
	for i := sort.Search(len(v.parts), func(i int) bool { return v.parts[i].end() > off }); n < len(p); i++ {
		if i == len(v.parts) {
			return n, io.EOF
		}
		from := off + int64(n) - v.parts[i].off
		dst := p[n : n+int(min(int64(len(p)-n), v.parts[i].size-from))]
		if int64(len(dst)) == v.parts[i].size {
			err = v.parts[i].decode(dst)
		} else {
			err = v.readWithin(v.parts[i], dst, from)
		}
		if err != nil {
			return n, explain(v.format, err)
		}
		n += len(dst)
	}
	return n, nil
}

func (v *view) readWithin(p part, dst []byte, from int64) error {
	d, ready := v.take(p)
	if !ready {
		d = decodedPart{p.off, slices.Grow(d.data[:0], int(p.size))[:p.size]}
		if err := p.decode(d.data); err != nil {
			return err
		}
	}
	copy(dst, d.data[from:])
	v.mu.Lock()
	defer v.mu.Unlock()
	v.kept = append(v.kept, d)
	return nil
}

// take hands over p if it is kept, or else the memory of the part that was used longest ago.
func (v *view) take(p part) (d decodedPart, ready bool) {
	v.mu.Lock()
	defer v.mu.Unlock()
	i := slices.IndexFunc(v.kept, func(d decodedPart) bool { return d.off == p.off })
	ready = i >= 0
	if ready || len(v.kept) >= keptParts {
		i = max(i, 0)
		d = v.kept[i]
		v.kept = slices.Delete(v.kept, i, i+1)
	}
	return d, ready
}
