//go:build linux && e2e

package bench

import (
	"bytes"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"
)

// cost is what one run took. MiB is the peak of the resident memory of all its processes together.
type cost struct{ seconds, mib float64 }

func must(b *testing.B, err error) {
	b.Helper()
	if err != nil {
		b.Fatal(err)
	}
}

// shell runs a script in dir, and measures it.
func shell(b *testing.B, dir, script string) (c cost) {
	b.Helper()
	var out bytes.Buffer
	cmd := exec.Command("sh", "-ec", script)
	cmd.Dir, cmd.Stdout, cmd.Stderr = dir, &out, &out
	start := time.Now()
	must(b, cmd.Start())
	done := make(chan error)
	go func() { done <- cmd.Wait() }()
	for {
		select {
		case err := <-done:
			if err != nil {
				b.Fatalf("%s: %v\n%s", script, err, &out)
			}
			c.seconds = time.Since(start).Seconds()
			return c
		case <-time.After(25 * time.Millisecond):
			c.mib = max(c.mib, residentMiB(fmt.Sprint(cmd.Process.Pid), ""))
		}
	}
}

// residentMiB adds up the high-water marks of a process and its descendants.
// A child that has yet to exec shares its parent's memory, and is left out.
func residentMiB(pid, parentProgram string) (mib float64) {
	program, _ := os.Readlink("/proc/" + pid + "/exe")
	if status, _ := os.ReadFile("/proc/" + pid + "/status"); program != parentProgram {
		mib = field(string(status), "VmHWM:") / 1024
	}
	lists, _ := filepath.Glob("/proc/" + pid + "/task/*/children")
	for _, list := range lists {
		children, _ := os.ReadFile(list) // it may just have ended
		for child := range strings.FieldsSeq(string(children)) {
			mib += residentMiB(child, program)
		}
	}
	return mib
}

// field returns the number that follows a name in a file of /proc, or 0.
func field(text, name string) float64 {
	_, rest, _ := strings.Cut(text, name)
	for word := range strings.FieldsSeq(rest) {
		n, _ := strconv.ParseFloat(word, 64)
		return n
	}
	return 0
}
