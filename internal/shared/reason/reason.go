// Package reason is the one table of the states in which a node cannot go on.
// The node's status, its console, its LED and the troubleshooting page all come from it.
package reason

import (
	"errors"
	"fmt"
	"slices"
)

// Code names a blocked state. Scripts match on it, so a code never changes its meaning.
type Code string

// Area groups the codes. Its value is the number of short flashes that follow the LED's long one.
type Area int

// The areas. One long flash and two short ones is a code of the Pi's firmware.
const (
	AreaNetwork Area = 1
	AreaStorage Area = 3
	AreaCluster Area = 4
	AreaSystem  Area = 5
	// AreaHealth is for what only `health` reports. It stops no node, so the LED never shows it.
	AreaHealth Area = 6
)

type Reason struct {
	Code     Code
	Area     Area
	Sentence string
	Next     string
}

// Table explains every code. Within an area it is in the order of their declarations.
var Table []Reason

// code declares one, with its row in the table.
func (a Area) code(c Code, sentence, next string) Code {
	Table = append(Table, Reason{c, a, sentence, next})
	return c
}

// Passing reports whether c is a normal stage of a boot, which deserves attention only if it lasts.
func (c Code) Passing() bool {
	return slices.Contains([]Code{
		TailscaleStarting, DataDiskSettling, Electing, ServerStarting, K3sStarting, ShuttingDown,
	}, c)
}

type Blocked struct {
	Code Code
	// Detail names the device, path or peer concerned. It holds no secret, and
	// nothing that changes while the state lasts, such as a time or a count.
	Detail string
}

func (b *Blocked) Error() string {
	if b.Detail == "" {
		return b.Code.Reason().Sentence
	}
	return b.Code.Reason().Sentence + " " + b.Detail
}

func (c Code) Errorf(format string, args ...any) error {
	return &Blocked{Code: c, Detail: fmt.Sprintf(format, args...)}
}

// Reason returns the table's row for c. A code from a newer release gets a neutral row.
func (c Code) Reason() Reason {
	for _, r := range Table {
		if r.Code == c {
			return r
		}
	}
	return Reason{c, AreaSystem, "The node cannot go on.",
		"Look the code up in the troubleshooting page of the node's release."}
}

// Of returns the Blocked in err's chain. Any other error counts as StepFailed.
func Of(err error) *Blocked {
	if b, ok := errors.AsType[*Blocked](err); ok {
		return b
	}
	return &Blocked{Code: StepFailed, Detail: err.Error()}
}

func Is(err error, c Code) bool { return err != nil && Of(err).Code == c }
