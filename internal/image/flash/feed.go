package flash

import (
	"context"
	"hash/maphash"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
)

const (
	// depth is how many windows the image may be read ahead of the slowest target.
	depth      = 8
	maxReaders = 4
)

func readers() int { return min(runtime.GOMAXPROCS(0), maxReaders) }

// piece is a span of the body, with a digest of each block, by which it is verified without a second read of the image.
type piece struct {
	span
	digests []uint64
}

var digestSeed = maphash.MakeSeed()

func digest(p []byte) uint64 { return maphash.Bytes(digestSeed, p) }

func digestsOf(data []byte) []uint64 {
	digests := make([]uint64, 0, (len(data)+block-1)/block)
	for p := range slices.Chunk(data, block) {
		digests = append(digests, digest(p))
	}
	return digests
}

// window is a part of the body on its way to every target.
type window struct {
	// ready is closed once data and pieces, or err, are set.
	ready  chan struct{}
	start  int64
	data   []byte
	pieces []piece
	err    error
	// users counts the targets that have yet to let go of data.
	users sync.WaitGroup
}

func (w *window) bytesOf(s span) []byte { return w.data[s.start-w.start : s.end-w.start] }

// feed reads the body once, and hands each window to every queue, in order.
type feed struct {
	image  *Image
	queues []chan *window
	// hungry counts the targets that have not failed. The others still empty their queues.
	hungry atomic.Int64
}

func newFeed(image *Image, targets int) *feed {
	f := &feed{image: image}
	for range targets {
		f.queues = append(f.queues, make(chan *window, depth))
	}
	f.hungry.Store(int64(targets))
	return f
}

// run ends early only if ctx has ended or every target has failed.
func (f *feed) run(ctx context.Context) {
	var ring [depth]*window
	var filling sync.WaitGroup
	turns := make(chan struct{}, readers())
	for i, spans := range f.image.body {
		w := &window{ready: make(chan struct{})}
		if old := ring[i%depth]; old == nil {
			w.data = aligned(windowSize)
		} else {
			old.users.Wait()
			w.data = old.data
		}
		if ctx.Err() != nil || f.hungry.Load() == 0 {
			break
		}
		ring[i%depth] = w
		w.users.Add(len(f.queues))
		turns <- struct{}{}
		filling.Go(func() {
			f.fill(w, spans)
			close(w.ready)
			<-turns
		})
		for _, queue := range f.queues {
			queue <- w
		}
	}
	filling.Wait()
	for _, queue := range f.queues {
		close(queue)
	}
}

func (f *feed) fill(w *window, spans []span) {
	w.start = spans[0].start
	w.err = f.image.read(w.bytesOf(span{w.start, spans[len(spans)-1].end}), w.start)
	if w.err != nil {
		return
	}
	for _, s := range spans {
		w.pieces = append(w.pieces, piece{s, digestsOf(w.bytesOf(s))})
	}
}
