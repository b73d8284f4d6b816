//go:build linux

package report

import (
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/prole-image/prole-image/internal/lib/text"
	"github.com/prole-image/prole-image/internal/shared/protocol"
)

// The mark is one line that is drawn over itself, so that none of it stays to mislead once the time is up.
const (
	eraseLine = "\r\x1b[2K"
	mark      = eraseLine + "\x1b[7m prole: this is %s (%.0f s) \x1b[0m\r"
)

// Identify blinks the LED and marks the consoles, for protocol.IdentifyFor from now. Any goroutine may call it.
func (r *Reporter) Identify(name string) protocol.Identified {
	r.identifying.Lock()
	defer r.identifying.Unlock()
	if r.closed {
		return protocol.Identified{}
	}
	r.marking.stop()
	shown := protocol.Identified{LED: r.led.identify(r.Root, true), Console: r.toConsoles("\n")}
	r.marking.start(func(ctx context.Context) {
		defer r.toConsoles(eraseLine)
		for left := protocol.IdentifyFor; left > 0; left -= time.Second {
			r.toConsoles(fmt.Sprintf(mark, text.Printable(name), left.Seconds()))
			if sleep(ctx, time.Second); ctx.Err() != nil {
				return // whoever stops this sees to the LED
			}
		}
		r.led.identify(r.Root, false)
	})
	return shown
}

// Close gives the LED back, and takes the mark off the consoles.
func (r *Reporter) Close() {
	r.identifying.Lock()
	defer r.identifying.Unlock()
	r.closed = true
	r.marking.stop()
	r.led.show(r.Root, protocol.Status{})
	r.led.identify(r.Root, false)
}

// background is a goroutine that can be stopped.
type background struct {
	cancel  context.CancelFunc
	running sync.WaitGroup
}

func (b *background) start(f func(context.Context)) {
	var ctx context.Context
	ctx, b.cancel = context.WithCancel(context.Background())
	b.running.Go(func() { f(ctx) })
}

// stop returns once it has ended.
func (b *background) stop() {
	if b.cancel != nil {
		b.cancel()
		b.running.Wait()
	}
}

func sleep(ctx context.Context, d time.Duration) {
	select {
	case <-ctx.Done():
	case <-time.After(d):
	}
}
