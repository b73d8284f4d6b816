package cli

import (
	"fmt"
	"slices"

	"gopkg.in/yaml.v3"

	"github.com/prole-image/prole-image/internal/operator"
	"github.com/prole-image/prole-image/internal/shared/config"
)

// printNodeEntries prints what is to be added to a config that has these entries, and a comment on each other machine.
// An entry has no role, which would bind the machine that is next to take a server's slot.
func (u *ui) printNodeEntries(r operator.Report, have []config.Node) error {
	var text string
	entries := slices.Clone(have)
	for _, m := range r.Machines {
		switch entry := newEntry(m, r.Machines, entries); {
		case config.FindNode(have, m.Name, m.IDs...).Key() != "":
			text += fmt.Sprintf("  # %s has an entry already.\n", m.Name)
		case entry.Match == "":
			u.warn(m.Name + " is left out, as it tells no MAC address or serial number of its own; " +
				"if it has an older release, run `prole-image apply` first")
		default:
			entries = append(entries, entry)
			text += entryText(entry, listed(m.Model, string(m.Role), m.Address))
		}
	}
	for _, m := range r.Silent {
		u.warn(m.Name + " is left out, as it does not answer")
	}
	if len(have) == 0 && len(entries) > 0 {
		text = "nodes:\n" + text
	}
	_, err := fmt.Fprint(u.stdout, text)
	return err
}

// newEntry returns a valid one that matches m and no other machine, or zero. It has m's name if the config takes that.
func newEntry(m operator.Entry, machines []operator.Entry, others []config.Node) config.Node {
	names := []string{m.Name, ""}
	// Of two machines with one name, the member keeps it.
	member := func(other operator.Entry) bool { return other.Name == m.Name && other.Node != nil }
	if m.Node == nil && slices.ContainsFunc(machines, member) ||
		slices.ContainsFunc(others, func(n config.Node) bool { return n.Name == m.Name }) {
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
	text := fmt.Sprintf("  - match: %q  # %s\n", entry.Match, comment)
	if entry.Name != "" {
		name, _ := yaml.Marshal(entry.Name) // a string, which it quotes if it looks like a number
		text += "    name: " + string(name)
	}
	return text
}
