// Package hint attaches the user's next step to an error, and marks the errors
// that are faults of usage or config.
package hint

import (
	"errors"
	"fmt"
	"io/fs"
)

type hinted struct {
	error
	next string
}

func (h hinted) Unwrap() error { return h.error }

// With returns err carrying a next step. It returns nil for a nil err.
func With(err error, format string, args ...any) error {
	if err == nil {
		return nil
	}
	return hinted{err, fmt.Sprintf(format, args...)}
}

// Next returns the outermost next step in err's chain, or "".
func Next(err error) string {
	if h, ok := errors.AsType[hinted](err); ok {
		return h.next
	}
	return ""
}

type exit struct {
	error
	status int
}

func (e exit) Unwrap() error { return e.error }

// Exit gives err a process status of its own. It returns nil for a nil err.
func Exit(err error, status int) error {
	if err == nil {
		return nil
	}
	return exit{err, status}
}

// Usage marks err as bad usage or config, which exits with status 2.
// It returns nil for a nil err.
func Usage(err error) error { return Exit(err, 2) }

// ExitCode is the process status for err: 0 done, 1 failed, or what Exit has given it.
func ExitCode(err error) int {
	if err == nil {
		return 0
	}
	if e, ok := errors.AsType[exit](err); ok {
		return e.status
	}
	return 1
}

// Cause leaves out the action and path of a file error, for a message that names its own.
func Cause(err error) error {
	if p, ok := errors.AsType[*fs.PathError](err); ok {
		return p.Err
	}
	return err
}
