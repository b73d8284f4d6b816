//go:build linux

package reset

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
)

// table is one table of iptables-save's output.
type table struct {
	name   string
	chains []string
	rules  []rule
}

type rule struct {
	// spec is the line after -A.
	spec                   string
	chain, target, comment string
}

var (
	// word keeps a quoted string whole, so that the text of a comment is never taken for an option.
	word = regexp.MustCompile(`"(?:[^"\\]|\\.)*"|\S+`)
	// networkName finds the network that a CNI plugin names in a comment.
	networkName = regexp.MustCompile(`name: \\"([^"\\]+)\\" id: `)
)

func parseSaved(saved string) (tables []*table) {
	t := &table{}
	for line := range strings.SplitSeq(saved, "\n") {
		if name, ok := strings.CutPrefix(line, "*"); ok {
			t = &table{name: name}
			tables = append(tables, t)
		} else if declared, ok := strings.CutPrefix(line, ":"); ok {
			name, _, _ := strings.Cut(declared, " ")
			t.chains = append(t.chains, name)
		} else if spec, ok := strings.CutPrefix(line, "-A "); ok {
			t.rules = append(t.rules, parseRule(spec))
		}
	}
	return tables
}

func parseRule(spec string) rule {
	r := rule{spec: spec}
	r.chain, _, _ = strings.Cut(spec, " ")
	for words := word.FindAllString(spec, -1); len(words) > 1; words = words[1:] {
		switch words[0] {
		case "-j", "-g":
			r.target, words = words[1], words[1:]
		case "--comment":
			r.comment, words = strings.TrimPrefix(words[1], `"`), words[1:]
		}
	}
	return r
}

// network is the CNI network that a rule was made for, or "".
func (r rule) network() string {
	if match := networkName.FindStringSubmatch(r.comment); match != nil {
		return match[1]
	}
	return ""
}

func hasPrefix(s string, prefixes ...string) bool {
	return slices.ContainsFunc(prefixes, func(p string) bool { return strings.HasPrefix(s, p) })
}

// undoScript returns the input for iptables-restore --noflush that removes k3s's
// part of saved, and the number of chains in that. It is empty if there is none.
func undoScript(saved string) (script string, chains int) {
	tables := parseSaved(saved)
	// Podman and nerdctl run the same CNI plugins. Beside them, only the chains of k3s's own pods go.
	sharedCNI, podChains := false, map[string]bool{}
	for _, t := range tables {
		for _, r := range t.rules {
			if network := r.network(); network == cniNetwork {
				podChains[r.target] = true
			} else if network != "" {
				sharedCNI = true
			}
		}
	}
	ours := func(chain string) bool {
		return hasPrefix(chain, "KUBE-", "FLANNEL-") || hasPrefix(chain, "CNI-") && (!sharedCNI || podChains[chain])
	}

	var out strings.Builder
	for _, t := range tables {
		var flush, unhook, drop []string
		for _, chain := range t.chains {
			if ours(chain) {
				flush, drop = append(flush, ":"+chain+" - [0:0]"), append(drop, "-X "+chain)
			}
		}
		for _, r := range t.rules {
			// Flannel and the network policy controller also put rules that do not jump into the built-in chains.
			if !ours(r.chain) && (ours(r.target) || hasPrefix(r.comment, "flanneld ", "KUBE-ROUTER ")) {
				unhook = append(unhook, "-D "+r.spec)
			}
		}
		if lines := slices.Concat(flush, unhook, drop); len(lines) > 0 {
			fmt.Fprintf(&out, "*%s\n%s\nCOMMIT\n", t.name, strings.Join(lines, "\n"))
			chains += len(drop)
		}
	}
	return out.String(), chains
}
