//go:build linux

package lab

import (
	"fmt"
	"io"
	"runtime"
	"sync"
)

// Run is the test runner's stand-in for a program: it calls scenario, then its
// cleanups, and returns the first fatal error. Logf writes to log.
func Run(name string, log io.Writer, scenario func(T)) error {
	p := &program{name: name, log: log}
	for step := func() { scenario(p) }; step != nil; step = p.popCleanup() {
		// Fatalf ends the calling goroutine, so each step has its own.
		var wg sync.WaitGroup
		wg.Go(step)
		wg.Wait()
	}
	return p.err
}

type program struct {
	name string
	log  io.Writer

	mu       sync.Mutex
	cleanups []func()
	err      error
}

func (p *program) Name() string { return p.name }
func (p *program) Helper()      {}

func (p *program) Cleanup(f func()) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.cleanups = append(p.cleanups, f)
}

func (p *program) popCleanup() func() {
	p.mu.Lock()
	defer p.mu.Unlock()
	last := len(p.cleanups) - 1
	if last < 0 {
		return nil
	}
	f := p.cleanups[last]
	p.cleanups = p.cleanups[:last]
	return f
}

func (p *program) Failed() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.err != nil
}

func (p *program) Logf(format string, args ...any) {
	p.mu.Lock()
	defer p.mu.Unlock()
	fmt.Fprintln(p.log, fmt.Sprintf(format, args...))
}

func (p *program) Fatalf(format string, args ...any) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.err == nil {
		p.err = fmt.Errorf(format, args...)
	}
	runtime.Goexit()
}
