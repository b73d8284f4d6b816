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

type usage struct{ error }

func (u usage) Unwrap() error { return u.error }

// Usage marks err as bad usage or config, which exits with status 2.
// It returns nil for a nil err.
func Usage(err error) error {
	if err == nil {
		return nil
	}
	return usage{err}
}

// ExitCode is the process status for err: 0 done, 1 failed, 2 bad usage or config.
func ExitCode(err error) int {
	if err == nil {
		return 0
	}
	if _, ok := errors.AsType[usage](err); ok {
		return 2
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
