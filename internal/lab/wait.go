//go:build linux

package lab

import (
	"fmt"
	"os"
	"regexp"
	"strings"
	"time"
)

// Eventually calls check until it returns nil. After timeout it returns the last error.
func Eventually(timeout time.Duration, check func() error) error {
	return poll(timeout, func() (bool, error) {
		err := check()
		return err == nil, err
	})
}

// poll calls check until it is done, and returns its last error. The pause grows
// with the wait, since the guests being waited for need the same cores.
func poll(timeout time.Duration, check func() (done bool, err error)) error {
	start := time.Now()
	for {
		done, err := check()
		if done {
			return err
		}
		waited := time.Since(start)
		if waited >= timeout {
			return fmt.Errorf("after %v: %w", timeout, err)
		}
		time.Sleep(min(time.Millisecond+waited/10, 2*time.Second, timeout-waited))
	}
}

// Mark is a place in a console's output. The zero Mark is its start.
type Mark int64

// logFile is the growing output of a process or a serial port.
type logFile struct{ path string }

// terminalNoise matches carriage returns, NULs and escape sequences, which
// systemd puts even in the middle of a unit's name.
var terminalNoise = regexp.MustCompile(`[\r\x00]|\x1b(\[[0-?]*[ -/]*[@-~]|[\]P][^\a\x1b\n]*(\a|\x1b\\)|[0-Z\\^-~])`)

func (f *logFile) mark() Mark {
	info, err := os.Stat(f.path)
	if err != nil {
		return 0
	}
	return Mark(info.Size())
}

// text returns the plain text after from. A log that is not there yet is empty.
func (f *logFile) text(from Mark) string {
	data, _ := os.ReadFile(f.path)
	return string(terminalNoise.ReplaceAll(data[min(int(from), len(data)):], nil))
}

// tail returns the last lines, ready to append to an error.
func (f *logFile) tail() string {
	text := strings.TrimSpace(f.text(max(0, f.mark()-4096)))
	if text == "" {
		return ""
	}
	lines := strings.Split(text, "\n")
	return fmt.Sprintf("\nend of %s:\n\t%s", f.path, strings.Join(lines[max(0, len(lines)-15):], "\n\t"))
}

// wait waits for pattern to appear after from, or until ended says why it never will.
func (f *logFile) wait(
	from Mark, pattern string, timeout time.Duration, ended func() error,
) (match []string, err error) {
	re, err := regexp.Compile("(?m)" + pattern)
	if err != nil {
		return nil, err
	}
	searched := Mark(-1)
	err = poll(timeout, func() (bool, error) {
		// Asked first, so that a process's last words are still searched.
		why := ended()
		if end := f.mark(); end != searched {
			searched = end
			match = re.FindStringSubmatch(f.text(from))
			if match != nil {
				return true, nil
			}
		}
		if why != nil {
			return true, why
		}
		return false, fmt.Errorf("no match%s", f.tail())
	})
	if err != nil {
		return nil, fmt.Errorf("wait for %q: %w", pattern, err)
	}
	return match, nil
}
