package download

import (
	"context"
	"io"
	"os"
	"sync"
)

// scratchSuffix names the file that a follower may write beside a partial download.
const scratchSuffix = ".scratch"

// Arriving is a file that is still being downloaded. Until Wait has succeeded
// nothing vouches for its bytes. Its methods may be called concurrently.
type Arriving struct {
	// Total is the size that the server announced, or -1.
	Total int64
	// Scratch is a path beside the download, for what is made from it. It is removed when the follower returns.
	Scratch string

	file     *os.File
	cancel   context.CancelFunc
	follower sync.WaitGroup

	mu      sync.Mutex
	changed sync.Cond
	size    int64
	sum     Sum   // set once the file is whole and checked
	err     error // set once it never will be
}

// follow starts the follower, if the file has one that is not running.
func (t *transfer) follow(ctx context.Context, total int64) {
	if t.Follow == nil || t.arriving != nil {
		return
	}
	a := &Arriving{Total: total, Scratch: t.part.Name() + scratchSuffix, file: t.part, size: t.size}
	ctx, a.cancel = context.WithCancel(ctx)
	a.changed.L, t.arriving = &a.mu, a
	_ = os.Remove(a.Scratch) // a killed run's
	context.AfterFunc(ctx, func() { a.update(func() { a.err = ctx.Err() }) })
	a.follower.Go(func() { t.Follow(ctx, a) })
}

// unfollow waits for the follower, after telling it the file's checksum, or for "" to give up.
func (t *transfer) unfollow(sum Sum) {
	if a := t.arriving; a != nil {
		defer a.cancel()
		if sum == "" {
			a.cancel()
		}
		a.update(func() { a.sum = sum })
		a.follower.Wait()
	}
	t.arriving = nil
	_ = os.Remove(t.part.Name() + scratchSuffix)
}

func (a *Arriving) update(change func()) {
	a.mu.Lock()
	defer a.mu.Unlock()
	change()
	a.changed.Broadcast()
}

// await returns once so many bytes are there, or the download has ended.
func (a *Arriving) await(wanted uint64) (size int64, sum Sum, err error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	for uint64(a.size) < wanted && a.sum == "" && a.err == nil {
		a.changed.Wait()
	}
	return a.size, a.sum, a.err
}

// Wait returns once the file is whole and has passed its check.
func (a *Arriving) Wait() (size int64, sum Sum, err error) { return a.await(1 << 63) }

// ReadAt waits for the bytes to arrive. It reports the end only of a file that has passed its check.
func (a *Arriving) ReadAt(p []byte, off int64) (int, error) {
	size, _, err := a.await(uint64(off) + uint64(len(p)))
	switch {
	case err != nil:
		return 0, err
	case off > size:
		return 0, io.ErrUnexpectedEOF
	}
	return a.file.ReadAt(p, off)
}
