package output

import (
	"bytes"
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"runtime"
	"slices"
	"strings"
	"sync"

	"github.com/prole-image/prole-image/internal/lib/download"
	"github.com/prole-image/prole-image/internal/lib/parallel"
	"github.com/prole-image/prole-image/internal/lib/sparse"
)

const (
	bmapBlock = 4096
	// pieceSize is where long ranges are cut, since a range is the unit of parallel hashing.
	pieceSize = 4 << 20
	// hashBuffer is small enough to stay in a core's cache between reading and hashing.
	hashBuffer = 256 << 10
	maxHashers = 16
)

// blockMap is a bmap file, version 2.0.
type blockMap struct {
	size   int64
	pieces []piece
}

// piece starts at a block, and ends at one or at the end of the image.
type piece struct {
	sparse.Range
	sum [sha256.Size]byte
}

func blocksIn(length int64) int64 { return (length + bmapBlock - 1) / bmapBlock }

func newBlockMap(size int64, used []sparse.Range) (*blockMap, error) {
	b := &blockMap{size: size}
	var covered int64
	byOffset := func(a, b sparse.Range) int { return cmp.Compare(a.Offset, b.Offset) }
	for _, r := range slices.SortedFunc(slices.Values(used), byOffset) {
		if r.Offset < 0 || r.Length < 0 || r.Length > size-r.Offset {
			return nil, fmt.Errorf("%d used bytes at %d are outside an image of %d", r.Length, r.Offset, size)
		}
		if r.Length == 0 {
			continue
		}
		end := min(size, blocksIn(r.End())*bmapBlock)
		for at := max(covered, r.Offset-r.Offset%bmapBlock); at < end; at = covered {
			if at != covered || at%pieceSize == 0 {
				b.pieces = append(b.pieces, piece{Range: sparse.Range{Offset: at}})
			}
			covered = min(end, at-at%pieceSize+pieceSize)
			b.pieces[len(b.pieces)-1].Length += covered - at
		}
	}
	if b.pieces == nil {
		return nil, errors.New("the image has no byte in use")
	}
	return b, nil
}

// bytes is the amount mapped.
func (b *blockMap) bytes() (n int64) {
	for _, p := range b.pieces {
		n += p.Length
	}
	return n
}

// zeroSum serves for most of a journal or inode table, which must be mapped although it is empty.
var zeroSum = sync.OnceValue(func() [sha256.Size]byte { return sha256.Sum256(make([]byte, pieceSize)) })

func (b *blockMap) hash(ctx context.Context, src *source, m *download.Meter) error {
	workers, newBuffer := min(runtime.GOMAXPROCS(0), maxHashers), func() []byte { return make([]byte, hashBuffer) }
	return parallel.Each(ctx, workers, len(b.pieces), newBuffer, func(_ context.Context, buf []byte, i int) error {
		defer m.Add(b.pieces[i].Length)
		return b.pieces[i].hash(src, buf)
	})
}

func (p *piece) hash(src *source, buf []byte) error {
	if p.Length == pieceSize && src.isHole(p.Range) {
		p.sum = zeroSum()
		return nil
	}
	h := sha256.New()
	for at := p.Offset; at < p.End(); at += int64(len(buf)) {
		part := buf[:min(int64(len(buf)), p.End()-at)]
		if err := src.read(part, at); err != nil {
			return err
		}
		h.Write(part)
	}
	h.Sum(p.sum[:0])
	return nil
}

func (b *blockMap) xml() []byte {
	// The file's checksum is taken with zeros in its own place.
	blank := strings.Repeat("0", 2*sha256.Size)
	doc := fmt.Appendf(nil, `<?xml version="1.0" ?>
<bmap version="2.0">
    <ImageSize> %d </ImageSize>
    <BlockSize> %d </BlockSize>
    <BlocksCount> %d </BlocksCount>
    <MappedBlocksCount> %d </MappedBlocksCount>
    <ChecksumType> sha256 </ChecksumType>
    <BmapFileChecksum> %s </BmapFileChecksum>
    <BlockMap>
`, b.size, bmapBlock, blocksIn(b.size), blocksIn(b.bytes()), blank)
	for _, p := range b.pieces {
		first, last := p.Offset/bmapBlock, blocksIn(p.End())-1
		blocks := fmt.Sprint(first)
		if last > first {
			blocks = fmt.Sprintf("%d-%d", first, last)
		}
		doc = fmt.Appendf(doc, "        <Range chksum=\"%x\"> %s </Range>\n", p.sum, blocks)
	}
	doc = append(doc, "    </BlockMap>\n</bmap>\n"...)
	return bytes.Replace(doc, []byte(blank), fmt.Appendf(nil, "%x", sha256.Sum256(doc)), 1)
}
