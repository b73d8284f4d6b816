package cli

import (
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/vbauerster/mpb/v8"
	"github.com/vbauerster/mpb/v8/decor"

	"github.com/prole-image/prole-image/internal/image/flash"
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
	u.bars.Lock()
	defer u.bars.Unlock()
	if u.bars.running == 0 {
		u.bars.display = mpb.New(mpb.WithOutput(u.stderr), mpb.WithWidth(30), mpb.WithAutoRefresh())
	}
	u.bars.running++
	return liveBar{&u.bars, u.bars.display.AddBar(max(total, 0), mpb.PrependDecorators(decor.Name(name+" ")),
		mpb.AppendDecorators(counter))}
}

// liveBars are the bars that run at one time. Their display ends with the last of them.
type liveBars struct {
	sync.Mutex
	running int
	display *mpb.Progress
}

// Write prints whole lines to stderr, above any bars. Several goroutines may call it.
func (u *ui) Write(lines []byte) (int, error) {
	u.bars.Lock()
	defer u.bars.Unlock()
	if u.bars.running > 0 {
		return u.bars.display.Write(lines)
	}
	return u.stderr.Write(lines)
}

type liveBar struct {
	all *liveBars
	bar *mpb.Bar
}

func (b liveBar) Add(n int64) { b.bar.IncrInt64(n) }

func (b liveBar) Done() {
	b.all.Lock()
	defer b.all.Unlock()
	b.bar.Abort(false)
	if b.all.running--; b.all.running == 0 {
		b.all.display.Wait()
	}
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

// longestBarName leaves room for the bar on 80 columns.
const longestBarName = 24

// flashBars shows several targets at once: as a bar each on a terminal, and elsewhere as plain lines.
type flashBars struct {
	ui      *ui
	total   int64
	display *mpb.Progress // nil without a terminal
	bars    []*flashBar
}

type flashBar struct {
	name  string
	stage atomic.Pointer[flash.Stage]
	live  *mpb.Bar
	// plain is that of the present stage, and has been told of done bytes.
	plain download.Bar
	done  int64
}

func newFlashBars(ui *ui, names []string, total int64) *flashBars {
	f := &flashBars{ui: ui, total: total}
	if ui.live {
		f.display = mpb.New(mpb.WithOutput(ui.stderr), mpb.WithAutoRefresh())
	}
	for _, name := range names {
		b := &flashBar{name: oneLine(name)}
		b.stage.Store(new(flash.Stage))
		f.bars = append(f.bars, b)
		if !ui.live {
			continue
		}
		short := []rune(b.name)
		if over := len(short) - longestBarName; over > 0 {
			short = append([]rune("..."), short[over+3:]...) // long names differ at their ends
		}
		// A bar that is given its total at the start ends as soon as it is full, and there is a second stage.
		b.live = f.display.AddBar(0, mpb.BarWidth(22),
			mpb.PrependDecorators(decor.Name(string(short), decor.WCSyncSpaceR),
				decor.Any(func(decor.Statistics) string { return fmt.Sprintf("%-9s", *b.stage.Load()) })),
			mpb.AppendDecorators(decor.CountersKibiByte("% .1f / % .1f")))
		b.live.SetTotal(total, false)
	}
	return f
}

func (f *flashBars) update(target int, stage flash.Stage, done int64) {
	b := f.bars[target]
	begins := *b.stage.Swap(&stage) != stage
	switch {
	case b.live != nil && stage == flash.Done:
		b.live.SetTotal(f.total, true)
	case b.live != nil && stage == flash.Failed:
		b.live.Abort(false)
	case b.live != nil:
		b.live.SetCurrent(done)
	case stage == flash.Writing || stage == flash.Verifying:
		if begins {
			b.plain, b.done = f.ui.progress(fmt.Sprintf("%s: %s", b.name, stage), f.total), 0
		}
		b.plain.Add(done - b.done)
		b.done = done
	}
}

// wait returns once the last state of each bar is on the screen.
func (f *flashBars) wait() {
	if f.display != nil {
		f.display.Wait()
	}
}
