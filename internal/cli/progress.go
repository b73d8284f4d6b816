package cli

import (
	"fmt"
	"time"

	"github.com/vbauerster/mpb/v8"
	"github.com/vbauerster/mpb/v8/decor"

	"github.com/prole-image/prole-image/internal/lib/download"
	"github.com/prole-image/prole-image/internal/lib/text"
)

// plainInterval is how often a long transfer shows life in a log.
const plainInterval = 10 * time.Second

// progress starts a bar on a terminal, and elsewhere prints plain lines. A total of -1 is unknown.
func (u *ui) progress(name string, total int64) download.Bar {
	name = text.PrintableLines(name)
	if !u.live {
		if total > 0 {
			u.say("%s (%s)", name, size(total))
		} else {
			u.say("%s", name)
		}
		return &plainBar{ui: u, name: name, total: total, shown: time.Now()}
	}
	counter := decor.CurrentKibiByte("% .1f")
	if total > 0 {
		counter = decor.CountersKibiByte("% .1f / % .1f")
	}
	// Each bar has its own display, which ends with it, so that lines can be printed between bars.
	display := mpb.New(mpb.WithOutput(u.stderr), mpb.WithWidth(30), mpb.WithAutoRefresh())
	return liveBar{display, display.AddBar(max(total, 0),
		mpb.PrependDecorators(decor.Name(name+" ")), mpb.AppendDecorators(counter))}
}

type liveBar struct {
	display *mpb.Progress
	bar     *mpb.Bar
}

func (b liveBar) Add(n int64) { b.bar.IncrInt64(n) }

func (b liveBar) Done() {
	b.bar.Abort(false)
	b.display.Wait()
}

type plainBar struct {
	ui          *ui
	name        string
	done, total int64
	shown       time.Time
}

func (b *plainBar) Add(n int64) {
	b.done += n
	if time.Since(b.shown) < plainInterval {
		return
	}
	b.shown = time.Now()
	amount := size(b.done)
	if b.total > 0 {
		amount = fmt.Sprintf("%d%%", 100*b.done/b.total)
	}
	b.ui.say("%s: %s", b.name, amount)
}

func (b *plainBar) Done() {}
