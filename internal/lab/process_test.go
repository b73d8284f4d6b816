//go:build linux

package lab

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/prole-image/prole-image/internal/lab/labtest"
)

// traces is what a lab could leave behind.
type traces struct{ namespace, scratch, logs string }

// populate fills a lab with processes that have children of their own.
func populate(l *Lab) traces {
	h := l.LAN(LANConfig{}).Host("a")
	_, err := h.Start("sh", "-c", "sleep 600 & echo started; wait").WaitLog("started", waitLimit)
	l.must("start", err)
	l.must("run", h.Command("sh", "-c", "sleep 600 &").Run())
	l.Disk(DiskConfig{})
	namespace, err := h.Output("readlink", "/proc/self/ns/net")
	l.must("name the namespace", err)
	return traces{namespace, l.scratch, l.LogDir()}
}

// remains lists the disks, and the processes and descriptors that hold the namespace.
func (tr traces) remains() error {
	var found []error
	if _, err := os.Stat(tr.scratch); err == nil {
		found = append(found, errors.New(tr.scratch))
	}
	processes, _ := filepath.Glob("/proc/[0-9]*/ns/net")
	descriptors, _ := filepath.Glob("/proc/self/fd/*")
	for _, link := range append(processes, descriptors...) {
		if target, _ := os.Readlink(link); target == tr.namespace {
			found = append(found, errors.New(link))
		}
	}
	return errors.Join(found...)
}

// pin has an outside process hold the namespace open, so that the kernel cannot
// give its number to another test's.
func (tr traces) pin(t *testing.T) {
	t.Helper()
	processes, _ := filepath.Glob("/proc/[0-9]*/ns/net")
	for _, link := range processes {
		if target, _ := os.Readlink(link); target != tr.namespace {
			continue
		}
		ns, err := os.Open(link)
		check(t, err)
		defer ns.Close()
		holder := exec.Command("sleep", "600")
		holder.ExtraFiles = []*os.File{ns}
		check(t, holder.Start())
		t.Cleanup(func() { _ = holder.Process.Kill(); _ = holder.Wait() })
		return
	}
	t.Fatalf("no process is in %s", tr.namespace)
}

func TestCleanupKeepsOnlyTheLogsOfAFailure(t *testing.T) {
	labtest.Root(t)
	t.Setenv("PROLE_ARTIFACTS", t.TempDir())
	for _, fail := range []bool{false, true} {
		var tr traces
		var log strings.Builder
		err := Run("demo", &log, func(run T) {
			tr = populate(New(run))
			tr.pin(t)
			if fail {
				run.Fatalf("on purpose")
				t.Error("Fatalf returned")
			}
		})
		if got := fmt.Sprint(err); got != map[bool]string{false: "<nil>", true: "on purpose"}[fail] {
			t.Fatalf("Run returned %s", got)
		}
		check(t, Eventually(waitLimit, tr.remains))
		_, err = os.Stat(tr.logs + "/a-sh.log")
		if (err == nil) != fail || strings.Contains(log.String(), tr.logs) != fail {
			t.Errorf("after failure %v, the log file: %v; printed: %q", fail, err, log.String())
		}
	}
}

func TestKilledRunLeavesNothing(t *testing.T) {
	if os.Getenv("LAB_TEST_VICTIM") != "" {
		tr := populate(New(t))
		fmt.Println(tr.namespace, tr.scratch)
		_, _ = io.Copy(io.Discard, os.Stdin)
		return
	}
	labtest.Root(t)
	victim := exec.Command(os.Args[0], "-test.run=^"+t.Name()+"$")
	victim.Env = append(os.Environ(), "LAB_TEST_VICTIM=1", "PROLE_ARTIFACTS="+t.TempDir())
	stdin, err := victim.StdinPipe()
	check(t, err)
	defer stdin.Close()
	stdout, err := victim.StdoutPipe()
	check(t, err)
	check(t, victim.Start())
	var tr traces
	_, err = fmt.Fscanln(bufio.NewReader(stdout), &tr.namespace, &tr.scratch)
	check(t, err)
	tr.pin(t)

	check(t, victim.Process.Kill())
	_ = victim.Wait()
	check(t, Eventually(waitLimit, tr.remains))
}

func wantError(t *testing.T, err error, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if err == nil || !strings.Contains(err.Error(), part) {
			t.Errorf("got error %v, want one with %q", err, part)
		}
	}
}

func TestProcess(t *testing.T) {
	h := newLab(t).LAN(LANConfig{}).Host("a")

	dying := h.Start("sh", "-c", `printf 'Started \033[0;1;39mssh\033[0m.\r\nlast words\n'; exit 3`)
	match, err := dying.WaitLog(`^Started (\w+)\.$`, waitLimit)
	if err != nil || match[1] != "ssh" {
		t.Errorf("matched %q, %v", match, err)
	}
	_, err = dying.WaitLog("never", time.Hour)
	wantError(t, err, "exit status 3", "last words")

	polite := h.Start("sh", "-c", "trap 'exit 0' TERM; echo ready; sleep 600 & wait")
	deaf := h.Start("sh", "-c", "trap '' TERM; echo ready; sleep 600")
	for _, p := range []*Process{polite, deaf} {
		_, err := p.WaitLog("ready", waitLimit)
		check(t, err)
	}
	check(t, polite.Stop(waitLimit))
	wantError(t, deaf.Stop(time.Millisecond), "still running")
	if deaf.Running() {
		t.Error("Stop left the process running")
	}

	_, err = h.Output("sh", "-c", "echo why >&2; false")
	wantError(t, err, "exit status 1: why")
	_, err = h.Output("no-such-program")
	wantError(t, err, "not found")
}

func TestEventuallyReportsTheLastError(t *testing.T) {
	tries := 0
	err := Eventually(10*time.Millisecond, func() error { tries++; return fmt.Errorf("try (%d)", tries) })
	wantError(t, err, "after 10ms", fmt.Sprintf("try (%d)", tries))
}
