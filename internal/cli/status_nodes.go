package cli

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"gopkg.in/yaml.v3"

	"github.com/prole-image/prole-image/internal/operator"
	"github.com/prole-image/prole-image/internal/shared/config"
)

// printNodeEntries prints what is to be added to a config that has these entries, and a comment on each other machine.
// An entry has no role, which would bind the machine that is next to take a server's slot.
func (u *ui) printNodeEntries(r operator.Report, have []config.Node) error {
	var lines []string
	var taken []config.Node
	// Of two machines with one name, the member keeps it.
	machines := slices.Clone(r.Machines)
	slices.SortStableFunc(machines, func(a, b operator.Entry) int { return cmp.Compare(rank(a), rank(b)) })
	for _, m := range machines {
		switch entry := newEntry(m, machines, slices.Concat(have, taken)); {
		case config.FindNode(have, m.Name, m.IDs...).Key() != "":
			lines = append(lines, fmt.Sprintf("  # %s has an entry already.", m.Name))
		case m.Kernel == "" && len(m.IDs) == 0:
			u.warn(m.Name + " is left out, as its release does not tell its hardware; run `prole-image apply` first")
		case entry.Match == "":
			u.warn(m.Name + " is left out, as it has no MAC address or serial number of its own")
		default:
			taken = append(taken, entry)
			lines = append(lines, entryText(entry, listed(m.Model, string(m.Role), m.Address)))
		}
	}
	for _, m := range r.Silent {
		u.warn(m.Name + " is left out, as it does not answer")
	}
	if len(have) == 0 && len(taken) > 0 {
		lines = slices.Insert(lines, 0, "nodes:")
	}
	_, err := fmt.Fprintln(u.stdout, strings.Join(lines, "\n"))
	return err
}

func rank(m operator.Entry) int {
	if m.Node != nil {
		return 0
	}
	return 1
}

// newEntry returns a valid one that matches m and no other machine, or zero. It has m's name if the config takes that.
func newEntry(m operator.Entry, machines []operator.Entry, others []config.Node) config.Node {
	names := []string{m.Name, ""}
	if slices.ContainsFunc(others, func(n config.Node) bool { return n.Name == m.Name }) {
		names = names[1:]
	}
	for _, id := range m.IDs {
		matched := 0
		for _, other := range machines {
			if slices.ContainsFunc(other.IDs, config.Node{Match: id}.Matches) {
				matched++
			}
		}
		for _, name := range names {
			entry := config.Node{Match: id, Name: name}
			_, err := config.Parse([]byte("version: 1\nnodes:\n"+entryText(entry, "")), "")
			if err == nil && matched == 1 {
				return entry
			}
		}
	}
	return config.Node{}
}

func entryText(entry config.Node, comment string) string {
	text := fmt.Sprintf("  - match: %q  # %s", entry.Match, comment)
	if entry.Name != "" {
		name, _ := yaml.Marshal(entry.Name) // a string, which it quotes if it looks like a number
		text += "\n    name: " + strings.TrimSpace(string(name))
	}
	return text
}
