package protocol

import (
	"errors"
	"fmt"
	"math"
	"regexp"
	"time"
)

// The calls that stream a machine's journal as lines of text. Any machine answers them. LogQuery.Stream picks one.
var (
	ReadLogs = Stream[LogQuery]{"/v1/logs", operators}
	// SelectLogs has a path of its own, since the first release would ignore all of a query but Lines and Follow.
	SelectLogs = Stream[LogQuery]{"/v1/logs/select", operators}
	// ReadRedactedLogs is SelectLogs without the machine's own tokens and keys.
	ReadRedactedLogs = Stream[LogQuery]{"/v1/logs/redacted", operators}
)

// AllLines is no bound on LogQuery.Lines.
const AllLines = math.MaxUint32

// LogQuery selects from the journal. Without Kernel and Units, that is of our units and k3s's.
type LogQuery struct {
	// Lines is how many of the latest entries come first.
	Lines uint32 `json:"lines"`
	// Follow goes on with new entries until the caller hangs up.
	Follow bool `json:"follow,omitempty"`
	Kernel bool `json:"kernel,omitempty"`
	// Units are names, or patterns of them.
	Units []string `json:"units,omitempty"`
	// Since leaves out older entries. Ago does the same by the machine's own clock, which may be wrong.
	Since time.Time     `json:"since,omitzero"`
	Ago   time.Duration `json:"ago,omitempty"`
	// Boot keeps to one boot: 0 is this one, and -1 the one before.
	Boot *int `json:"boot,omitempty"`
}

// Stream is the call for q. A machine that could not answer all of q fails it with ErrUnknownCall.
func (q LogQuery) Stream() Stream[LogQuery] {
	if q.Kernel || len(q.Units) > 0 || !q.Since.IsZero() || q.Ago != 0 || q.Boot != nil {
		return SelectLogs
	}
	return ReadLogs
}

// EarlierBoot reports whether q is about a boot that has ended.
func (q LogQuery) EarlierBoot() bool { return q.Boot != nil && *q.Boot < 0 }

var unitPattern = regexp.MustCompile(`^[\w:.@\\*?\[\]-]{1,255}$`)

// Check refuses a query that has no true answer.
func (q LogQuery) Check() error {
	for _, unit := range q.Units {
		if !unitPattern.MatchString(unit) {
			return fmt.Errorf("%q is not the name of a unit, such as ssh or k3s.service", unit)
		}
	}
	switch {
	case q.Kernel && len(q.Units) > 0:
		return errors.New("the kernel is in no unit, so ask for either --kernel or --unit")
	case q.Boot != nil && *q.Boot > 0:
		return errors.New("--boot counts back: 0 is this boot, and -1 the one before")
	case q.EarlierBoot() && q.Follow:
		return errors.New("an earlier boot gets no new entries, so leave out --follow")
	}
	return nil
}
