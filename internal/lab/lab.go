//go:build linux

// Package lab builds throwaway networks of namespaces and virtual machines for
// tests and the demo. It needs root.
//
//	l := lab.New(t)
//	lan := l.LAN(lab.LANConfig{DHCP: true})
//	laptop := lan.Host("laptop")
//	node := lan.VM(lab.VMConfig{Name: "node", Image: "out/x86.img"})
//	node.PowerOn()
//
// Calls that arrange the scene end the run when they fail, as t.Fatal does, so
// they belong on the test's own goroutine. Calls that observe it return errors.
//
// No network has a route out. Namespaces are held only by descriptors, and
// processes are tied to this one, so a killed run leaves nothing but its logs.
package lab

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"sync"
)

// T is the part of testing.TB that a lab uses. Run provides one to programs.
type T interface {
	Name() string
	Helper()
	Cleanup(func())
	Failed() bool
	Logf(format string, args ...any)
	Fatalf(format string, args ...any)
}

// Lab owns networks, machines and files, and ends them all with its T.
type Lab struct {
	t       T
	logs    string
	scratch string
	group   *group // holds the processes made by Command

	mu      sync.Mutex
	undo    []func()
	serials map[string]int
}

var unsafeInName = regexp.MustCompile(`[^\w.-]+`)

// New starts an empty lab. If the run fails, its consoles and process logs are
// kept under out/e2e in the repository, or under $PROLE_ARTIFACTS.
func New(t T) *Lab {
	t.Helper()
	l := &Lab{t: t, serials: map[string]int{}}
	if os.Geteuid() != 0 {
		t.Fatalf("the lab makes network namespaces, which needs root")
	}
	t.Cleanup(l.close)

	var err error
	l.logs, err = makeLogDir(t.Name())
	l.must("make the log directory", err)
	l.scratch, err = os.MkdirTemp("", "prole-lab-")
	l.must("make the scratch directory", err)
	l.group, err = newGroup(l.scratch)
	l.must("start the lab's process group", err)
	return l
}

// Dir returns a new directory that is deleted with the lab, once its processes have ended.
func (l *Lab) Dir() string {
	l.t.Helper()
	dir := filepath.Join(l.scratch, l.unique("dir"))
	l.must("make a directory", os.Mkdir(dir, 0o755))
	return dir
}

// LogDir returns the directory that is kept when the run fails.
func (l *Lab) LogDir() string { return l.logs }

func (l *Lab) must(action string, err error) {
	if err != nil {
		l.t.Helper()
		l.t.Fatalf("lab: %s: %v", action, err)
	}
}

// onClose registers f to run when the lab ends, latest first.
func (l *Lab) onClose(f func()) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.undo = append(l.undo, f)
}

func (l *Lab) close() {
	l.mu.Lock()
	undo := l.undo
	l.undo = nil
	l.mu.Unlock()
	for _, f := range slices.Backward(undo) {
		f()
	}
	if l.group != nil {
		l.group.end()
	}
	err := os.RemoveAll(l.scratch)
	if !l.t.Failed() {
		err = errors.Join(err, os.RemoveAll(l.logs))
	} else if l.logs != "" {
		l.t.Logf("consoles and logs are kept in %s", l.logs)
	}
	if err != nil {
		l.t.Logf("lab: clean up: %v", err)
	}
}

// next counts the uses of a name, from 1.
func (l *Lab) next(name string) int {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.serials[name]++
	return l.serials[name]
}

// unique makes a file name from name, numbered from its second use.
func (l *Lab) unique(name string) string {
	name = unsafeInName.ReplaceAllString(name, "_")
	if n := l.next("file " + name); n > 1 {
		return fmt.Sprintf("%s.%d", name, n)
	}
	return name
}

func makeLogDir(name string) (string, error) {
	parent := os.Getenv("PROLE_ARTIFACTS")
	if parent == "" {
		root, err := repoRoot()
		if err != nil {
			return "", err
		}
		parent = filepath.Join(root, "out", "e2e")
	}
	parent, err := filepath.Abs(parent)
	if err != nil {
		return "", err
	}
	if err := os.MkdirAll(parent, 0o755); err != nil {
		return "", err
	}
	dir, err := os.MkdirTemp(parent, unsafeInName.ReplaceAllString(name, "_")+"-")
	if err != nil {
		return "", err
	}
	// Whoever ran the tests under sudo will want to read the logs without it.
	return dir, os.Chmod(dir, 0o755)
}

func repoRoot() (string, error) {
	start, err := os.Getwd()
	if err != nil {
		return "", err
	}
	for dir := start; dir != "/"; dir = filepath.Dir(dir) {
		if _, err := os.Stat(filepath.Join(dir, "go.mod")); err == nil {
			return dir, nil
		}
	}
	return "", fmt.Errorf("no go.mod in or above %s: run this inside the repository", start)
}
