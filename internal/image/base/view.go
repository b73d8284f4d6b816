package base

import (
	"bytes"
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"slices"
	"sort"
	"sync"

	"github.com/klauspost/compress/flate"
	"github.com/klauspost/compress/zstd"
	"github.com/lima-vm/go-qcow2reader/image/qcow2"
	qcow2log "github.com/lima-vm/go-qcow2reader/log"

	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/lib/parallel"
)

const (
	// maxPart is the largest part that is worth decoding for the sake of a few bytes in it.
	maxPart = 4 << 20
	// keptParts is how many decoded parts a view holds on to for small reads. Looking up one path
	// goes back and forth between about two parts for each of its directories.
	keptParts = 16
)

// View is Raw for an image that is read only once. One that was packed in small
// independent parts, as the builder's output is, is not unpacked: each read
// decodes and checks just the parts that it touches. Reads may be concurrent.
func (b *Base) View(ctx context.Context) (*io.SectionReader, error) {
	v := &view{format: b.format}
	// What cannot be indexed, or does not start as a disk does, is left to the unpacker,
	// which knows what to say about it.
	switch b.format {
	case "xz":
		v.parts = xzParts(b.file, b.size)
	case "zstd":
		v.parts = zstdParts(b.file, b.size)
	}
	head := make([]byte, headSize)
	if _, err := v.ReadAt(head, 0); err == nil && checkRaw(head, "holds") == nil {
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

const (
	maxClusterBits = 21
	// qcow2Stride is one worker's share at a time: a whole number of clusters of any size.
	qcow2Stride = 1 << maxClusterBits
	// qcow2Memory is what one worker needs, in the worst case.
	qcow2Memory = 4 * qcow2Stride

	convertHint = "make a plain image of it with `qemu-img convert -O raw`"
)

// setUpQcow2 gives the library zstd, and decoders that are reused, since an
// image has tens of thousands of clusters. Its warnings are of no use to the user.
var setUpQcow2 = sync.OnceFunc(func() {
	qcow2log.SetWarnFunc(func(string) {})
	qcow2.SetDecompressor(qcow2.CompressionTypeZlib, pooled(func(old io.Reader, r io.Reader) (io.Reader, error) {
		if d, ok := old.(flate.Resetter); ok {
			return old, d.Reset(r, nil)
		}
		return flate.NewReader(r), nil
	}))
	qcow2.SetDecompressor(qcow2.CompressionTypeZstd, pooled(func(old io.Reader, r io.Reader) (io.Reader, error) {
		if d, ok := old.(*zstd.Decoder); ok {
			return old, d.Reset(r)
		}
		return zstd.NewReader(r, zstd.WithDecoderConcurrency(1), zstd.WithDecoderMaxWindow(qcow2Memory))
	}))
})

// clusterReader decodes one cluster, and goes back to its pool when it is closed.
type clusterReader struct {
	decoder io.Reader
	pool    *sync.Pool
}

// pooled takes a function that points an old decoder, or a new one for nil, at r.
func pooled(reset func(old, r io.Reader) (io.Reader, error)) qcow2.Decompressor {
	pool := &sync.Pool{}
	return func(r io.Reader) (io.ReadCloser, error) {
		c, ok := pool.Get().(*clusterReader)
		if !ok {
			c = &clusterReader{pool: pool}
		}
		var err error
		c.decoder, err = reset(c.decoder, r)
		return c, err
	}
}

// Read fills p. The library reads once, and after a short read decodes the
// cluster again from its start; it also takes an EOF for the end of the image.
func (c *clusterReader) Read(p []byte) (int, error) { return io.ReadFull(c.decoder, p) }

func (c *clusterReader) Close() error {
	c.pool.Put(c)
	return nil
}

func unpackQcow2(ctx context.Context, src *source, out *sink) (int64, error) {
	setUpQcow2()
	if err := checkQcow2(src); err != nil {
		return 0, err
	}
	img, err := qcow2.Open(src, nil)
	if err != nil {
		return 0, err
	}
	if err := img.Readable(); err != nil {
		return 0, hint.With(err, convertHint)
	}
	size := img.Size()
	if err := out.resize(size); err != nil {
		return 0, err
	}
	strides, newBuffer := int((size+qcow2Stride-1)/qcow2Stride), func() []byte { return make([]byte, qcow2Stride) }
	copyStride := func(_ context.Context, buf []byte, i int) error {
		off := int64(i) * qcow2Stride
		return copyClusters(img, out, buf[:min(qcow2Stride, size-off)], off)
	}
	return size, parallel.Each(ctx, workers(qcow2Memory), strides, newBuffer, copyStride)
}

func copyClusters(img *qcow2.Qcow2, out *sink, buf []byte, off int64) error {
	if first, err := img.Extent(off, int64(len(buf))); err != nil || (first.Zero && first.Length == int64(len(buf))) {
		return err
	}
	if n, err := img.ReadAt(buf, off); n < len(buf) {
		return cmp.Or(err, io.ErrUnexpectedEOF)
	}
	_, err := out.write(buf, off)
	return err
}

// checkQcow2 refuses what the library would follow to another file, allocate
// without bound for, or read past.
func checkQcow2(src *source) error {
	var h struct {
		qcow2.HeaderFieldsV2
		qcow2.HeaderFieldsV3
	}
	head := make([]byte, binary.Size(h))
	if _, err := src.ReadAt(head, 0); err != nil {
		return err
	}
	if err := binary.Read(bytes.NewReader(head), binary.BigEndian, &h); err != nil {
		return err
	}
	switch {
	case h.BackingFileOffset != 0:
		return hint.With(errors.New("it holds only the changes to a backing file"), convertHint)
	case h.CryptMethod != qcow2.CryptMethodNone:
		return hint.With(errors.New("it is encrypted"), convertHint)
	case h.Version != 2 && h.Version != 3:
		return hint.With(fmt.Errorf("it is qcow version %d, and only 2 and 3 can be read", h.Version), convertHint)
	case h.Size > MaxSize:
		return errTooLarge
	case h.Version == 3 && h.IncompatibleFeatures&(1<<qcow2.IncompatibleFeaturesCorruptBit) != 0:
		return hint.With(errors.New("QEMU has marked it as corrupt"), "repair it with `qemu-img check -r all`")
	case h.Version == 3 && h.IncompatibleFeatures&(1<<qcow2.IncompatibleFeaturesExtendedL2EntriesBit) != 0:
		return hint.With(errors.New("it has subclusters (extended_l2), which cannot be read"), convertHint)
	case h.ClusterBits < 9 || h.ClusterBits > maxClusterBits || h.L1Size > 1<<20 || h.NbSnapshots > 1<<16:
		return errors.New("the header is out of range")
	case h.L1TableOffset > uint64(src.size) || h.NbSnapshots > 0 && h.SnapshotsOffset > uint64(src.size):
		return io.ErrUnexpectedEOF // the library panics on an offset with its top bit set
	}
	return nil
}
