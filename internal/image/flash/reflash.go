package flash

import (
	"bytes"
	"context"
	"slices"

	"github.com/prole-image/prole-image/internal/lib/parallel"
)

const (
	// sampleCount is small because each sample of a packed image costs the unpacking of a window.
	sampleCount = 12
	// shortestGap is the least that is worth leaving out of a read or a write. A request costs a card about as much.
	shortestGap = 16 * block
)

var zeroBlock = make([]byte, block)

// samples returns blocks from all over the body. None is of zeros, which any blank disk would match.
func (im *Image) samples(ctx context.Context) []patch {
	found := make([]patch, min(sampleCount, len(im.body)))
	newBuffer := func() []byte { return make([]byte, windowSize) }
	// Writing reports an image that cannot be read.
	_ = parallel.Each(ctx, readers(), len(found), newBuffer, func(_ context.Context, buf []byte, i int) error {
		s := im.body[(2*i+1)*len(im.body)/(2*len(found))][0]
		err := im.read(buf[:s.length()], s.start)
		for at := s.length() - block; at >= 0 && err == nil && found[i].data == nil; at -= block {
			if data := buf[at : at+block]; !bytes.Equal(data, zeroBlock) {
				found[i] = patch{s.start + at, slices.Clone(data)}
			}
		}
		return err
	})
	return slices.DeleteFunc(found, func(p patch) bool { return p.data == nil })
}

// holdsMost reports whether a disk has at least half of the samples.
// From there on comparing pays, even on a disk that writes as fast as it reads.
func holdsMost(d *device, samples []patch) bool {
	buf, hits := aligned(block), 0
	for _, s := range samples {
		if s.span().end <= d.size && d.read(buf, s.at) == nil && bytes.Equal(buf, s.data) {
			hits++
		}
	}
	return hits > 0 && 2*hits >= len(samples)
}

// suspects are the digests of the blocks that must be read back after a reflash.
//
// The reading that finds a block unchanged also verifies it, unless a later write lands on it, as on a card that
// wraps its addresses. But then the block which that write was meant for has read the same as this one. So the
// suspects are all that was written, and all that was written over, wherever else the image has the same.
type suspects map[uint64]bool

// newSuspects knows of the zeros at the disk's edges, which the partition tables are written over.
func newSuspects() suspects { return suspects{digest(zeroBlock): true} }

// has is always true of nil, which stands for a disk that was written unseen.
func (s suspects) has(digest uint64) bool { return s == nil || s[digest] }

// differences reads the place of a piece, and returns the parts that must be written.
func (j *job) differences(p piece, want []byte) []piece {
	found := j.buf[:len(want)]
	if j.device.read(found, p.start) != nil {
		j.suspects = nil // a write often mends what cannot be read
		return []piece{p}
	}
	parts := p.parts(func(i int) bool { return !bytes.Equal(blockOf(found, i), blockOf(want, i)) })
	for _, part := range parts {
		for i, fresh := range part.digests {
			old := digest(blockOf(found[part.start-p.start:], i))
			j.suspects[old], j.suspects[fresh] = true, true
		}
	}
	return parts
}

func blockOf(data []byte, i int) []byte { return data[i*block : min((i+1)*block, len(data))] }

// parts returns the stretches of a piece that hold the wanted blocks, and no gap that is worth leaving out.
func (p piece) parts(wanted func(i int) bool) (parts []piece) {
	first := 0
	for i := range p.digests {
		if !wanted(i) {
			continue
		}
		at := p.start + int64(i)*block
		if last := len(parts) - 1; last >= 0 && at-parts[last].end < shortestGap {
			parts = parts[:last]
		} else {
			first = i
		}
		parts = append(parts, piece{span{p.start + int64(first)*block, min(at+block, p.end)}, p.digests[first : i+1]})
	}
	return parts
}
