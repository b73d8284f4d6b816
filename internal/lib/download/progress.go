package download

import "sync"

// Bar shows the progress of one transfer. Its methods are never called concurrently.
type Bar interface {
	Add(n int64)
	// Done ends the bar, whether or not it is full.
	Done()
}

// Progress starts a bar. A total of -1 is unknown.
type Progress func(name string, total int64) Bar

// Meter is a bar that several goroutines may move, and that stops at its total. The zero value shows nothing.
type Meter struct {
	mu   sync.Mutex
	bar  Bar
	left int64
}

// Meter starts a bar whose total is known. p may be nil.
func (p Progress) Meter(name string, total int64) *Meter {
	if p == nil {
		return &Meter{}
	}
	return &Meter{bar: p(name, total), left: total}
}

// Add moves the bar.
func (m *Meter) Add(n int64) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if step := min(n, m.left); step > 0 {
		m.left -= step
		m.bar.Add(step)
	}
}

// Done ends the bar. Later calls of Add do nothing.
func (m *Meter) Done() {
	if m.bar == nil {
		return
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.left = 0
	m.bar.Done()
}
