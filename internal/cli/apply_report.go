package cli

import (
	"fmt"
	"slices"
	"strings"

	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/operator"
	"github.com/prole-image/prole-image/internal/shared/protocol"
)

// exitChanges is the status of `apply --dry-run --exit-code` where there is something to apply.
const exitChanges = 3

// applyReport is the difference between the config and the nodes, and the JSON of `apply`.
type applyReport struct {
	Changes bool         `json:"changes"`
	Nodes   []nodeReport `json:"nodes"`
}

type nodeReport struct {
	Name string `json:"name"`
	// Nothing is known of a node that does not answer, so it has none of the other fields.
	Answers bool `json:"answers"`
	*nodeChanges
}

// nodeChanges has no list that is nil.
type nodeChanges struct {
	Changes      bool                  `json:"changes"`
	Files        []protocol.FileChange `json:"files"`
	Cluster      []string              `json:"cluster"`
	Restarts     []string              `json:"restarts"`
	Reboot       bool                  `json:"reboot"`
	Irreversible []string              `json:"irreversible"`
	Unapplied    []operator.Unapplied  `json:"unapplied"`
	Failures     []protocol.Problem    `json:"failures"`
	Warnings     []string              `json:"warnings"`
}

func notNil[T any](list []T) []T { return append([]T{}, list...) }

func newApplyReport(a *operator.Applying) applyReport {
	r := applyReport{Changes: a.Changes()}
	for _, t := range a.Nodes {
		p := t.Preview
		if p.Empty() {
			p.Restarts, p.Reboot = nil, false
		}
		r.Nodes = append(r.Nodes, nodeReport{t.Name, true, &nodeChanges{
			Changes: !p.Empty(), Files: notNil(p.Files), Cluster: notNil(p.Cluster), Restarts: notNil(p.Restarts),
			Reboot: p.Reboot, Irreversible: notNil(p.Irreversible), Unapplied: notNil(t.Unapplied),
			Failures: notNil(t.Failures()), Warnings: notNil(p.Warnings),
		}})
	}
	for _, name := range a.Silent {
		r.Nodes = append(r.Nodes, nodeReport{Name: name})
	}
	return r
}

// String has each difference once, under the nodes that have it.
func (r applyReport) String() string {
	var texts []string
	names := map[string][]string{}
	for _, n := range r.Nodes {
		text := n.describe()
		if names[text] == nil {
			texts = append(texts, text)
		}
		names[text] = append(names[text], n.Name)
	}
	for i, text := range texts {
		texts[i] = strings.Join(names[text], ", ") + ":\n" + text
	}
	return strings.Join(texts, "")
}

func (n nodeReport) describe() string {
	if !n.Answers {
		return "  does not answer, and catches up when it returns\n"
	}
	var text strings.Builder
	each := func(lead string, lines ...string) {
		for _, line := range lines {
			fmt.Fprintf(&text, "  %s%s\n", lead, line)
		}
	}
	if !n.Changes && len(n.Unapplied)+len(n.Failures) == 0 {
		each("nothing to change", "")
	}
	for _, f := range n.Files {
		each(string(f.What)+" ", f.Path)
		each("    ", f.Lines...)
	}
	each("in the cluster, ", n.Cluster...)
	if n.Reboot {
		each("drains and reboots", "")
	} else if len(n.Restarts) > 0 {
		each("restarts ", strings.Join(n.Restarts, ", "))
	}
	each("cannot undo ", n.Irreversible...)
	for _, u := range n.Unapplied {
		each("does not change "+u.Setting+": ", u.Message)
		each("    next: ", u.Next)
	}
	for _, f := range n.Failures {
		each("has failed so far: ", f.Message)
	}
	each("warning: ", n.Warnings...)
	return text.String()
}

// names lists the nodes that something holds for.
func (r applyReport) names(holds func(nodeReport) bool) string {
	var names []string
	for _, n := range r.Nodes {
		if holds(n) {
			names = append(names, n.Name)
		}
	}
	return strings.Join(names, ", ")
}

func (r applyReport) question() string {
	if r.names(func(n nodeReport) bool { return n.Answers && len(n.Irreversible) > 0 }) != "" {
		return "Apply it, though not all of it can be undone?"
	}
	return "Apply it?"
}

// exceptions completes "the revision is applied".
func (r applyReport) exceptions() string {
	var settings []string
	for _, n := range r.Nodes {
		for i := 0; n.Answers && i < len(n.Unapplied); i++ {
			settings = append(settings, n.Unapplied[i].Setting)
		}
	}
	if slices.Sort(settings); settings == nil {
		return ""
	}
	return ", but nodes still differ in " + strings.Join(slices.Compact(settings), ", ")
}

// verdict is nil only if every node has said that it has nothing to change.
func (r applyReport) verdict() error {
	if changed := r.names(func(n nodeReport) bool { return n.Answers && n.Changes }); changed != "" {
		err := fmt.Errorf("there are changes for %s", changed)
		return hint.Exit(hint.With(err, "make them with `prole-image apply`"), exitChanges)
	}
	if silent := r.names(func(n nodeReport) bool { return !n.Answers }); silent != "" {
		return hint.With(fmt.Errorf("there may be changes for %s, which did not answer", silent),
			"see why with `prole-image status`")
	}
	return nil
}
