package discovery

import (
	"fmt"
	"strings"
	"unicode"
)

// Printable replaces whatever could drive a terminal. Text from a node, or from a disk's label, passes it before it is shown.
func Printable(s string) string {
	return strings.Map(func(r rune) rune {
		if unicode.IsPrint(r) {
			return r
		}
		return '?'
	}, s)
}

// String describes the machine in a few lines.
func (s Status) String() string {
	var b strings.Builder
	row := func(label, value string) {
		if value != "" {
			fmt.Fprintf(&b, "%-10s %s\n", label, Printable(value))
		}
	}
	row("name", s.Name)
	row("role", string(s.Role))
	row("state", string(s.State))
	row("step", s.Step)
	row("address", strings.TrimSpace(s.Address+" "+s.Interface))
	row("data disk", s.Data())
	row("k3s", s.K3sVersion)
	row("cluster", fmt.Sprintf("%.12s", s.ClusterID))
	row("key", fmt.Sprintf("%.16s", s.Key))
	for _, p := range s.Problems() {
		row("reason", fmt.Sprintf("%s: %s", p.Code, p.Message))
		row("next", p.Next)
	}
	return b.String()
}

// Data names the data disk, and the override if it is set.
func (s Status) Data() string {
	if s.AllowSD {
		return strings.TrimSpace(s.DataDisk + " (allow-sd)")
	}
	return s.DataDisk
}

// Problems returns the reason, if there is one, and then the warnings.
func (s Status) Problems() []Problem {
	if s.Reason == nil {
		return s.Warnings
	}
	return append([]Problem{*s.Reason}, s.Warnings...)
}
