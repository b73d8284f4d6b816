//go:build linux

package livefs

import (
	"fmt"
	"net/url"
	"os"
	"path"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/rogpeppe/go-internal/diff"
	"gopkg.in/yaml.v3"

	"github.com/prole-image/prole-image/internal/provision"
	"github.com/prole-image/prole-image/internal/provision/draft"
	"github.com/prole-image/prole-image/internal/provision/record"
	"github.com/prole-image/prole-image/internal/shared/paths"
	"github.com/prole-image/prole-image/internal/shared/plan"
	"github.com/prole-image/prole-image/internal/shared/protocol"
)

// The limits of what is shown of one file.
const (
	maxLines = 60
	maxWidth = 160
	maxText  = 256 << 10
)

// Show describes changes to the system at root, with no secret.
func Show(root string, changes []plan.Change) (shown []protocol.FileChange) {
	tree := draft.New(Tree(root))
	for _, c := range changes {
		if c.Path == record.Path || c.Op == plan.OpMkdir {
			continue
		}
		file := protocol.FileChange{Path: c.Path, What: protocol.EditAdd}
		info, err := tree.Lstat(draft.Name(c.Path))
		if err == nil {
			file.What = protocol.EditChange
		}
		public := func(mode os.FileMode) bool { return mode&0o004 != 0 || path.Base(c.Path) == "authorized_keys" }
		old := func() []byte {
			data, _ := tree.ReadFile(draft.Name(c.Path)) // a new file had nothing
			return data
		}
		switch {
		case c.Op == plan.OpRemove:
			file.What = protocol.EditRemove
		case c.Op == plan.OpSymlink:
			file.Lines = []string{"+ a link to " + c.Target}
		case c.Path == paths.Manifest:
			var secrets []string
			file.Lines = lines(settings(old(), &secrets), settings(c.Data, &secrets))
		// The user's own files may hold anything, whatever their mode, and so may what the base's file replaces.
		case c.Secret, c.Why == provision.WhyFiles, c.Why == record.WhyRestored, c.Source != "":
		case !public(c.Mode), err == nil && (!public(info.Mode()) || info.Size() > maxText):
		default:
			file.Lines = lines(old(), c.Data)
		}
		shown = append(shown, file)
	}
	return shown
}

func lines(before, after []byte) (changed []string) {
	if len(after) > maxText || !utf8.Valid(before) || !utf8.Valid(after) {
		return nil
	}
	const headerLines = 3
	all := strings.Split(string(diff.Diff("", before, "", after)), "\n")
	for _, line := range all[min(headerLines, len(all)):] {
		if strings.HasPrefix(line, "-") || strings.HasPrefix(line, "+") {
			changed = append(changed, fmt.Sprintf("%c %.*s", line[0], maxWidth, line[1:]))
		}
	}
	if len(changed) > maxLines {
		return append(changed[:maxLines], fmt.Sprintf("  and %d more lines", len(changed)-maxLines))
	}
	return changed
}

// secretWords mark the keys of a manifest, and the arguments for k3s's parts, whose values are not shown.
var secretWords = []string{"password", "token", "secret", "access-key", "auth", "datastore-endpoint"}

func isSecret(name string) bool {
	return !strings.HasPrefix(name, "secrets-encryption") &&
		slices.ContainsFunc(secretWords, func(word string) bool { return strings.Contains(name, word) })
}

// settings gives each value of a manifest a line with its whole key, so that a changed line says
// where it is. Secrets are numbered, so that a changed one shows as changed. What cannot be read is left out.
func settings(manifest []byte, secrets *[]string) (text []byte) {
	var doc yaml.Node
	if yaml.Unmarshal(manifest, &doc) != nil {
		return nil
	}
	var walk func(n *yaml.Node, path, key string)
	walk = func(n *yaml.Node, path, key string) {
		for i, child := range n.Content {
			switch {
			case n.Kind == yaml.MappingNode && i%2 == 1:
				walk(child, path+"."+n.Content[i-1].Value, n.Content[i-1].Value)
			// An entry of a list goes by its first value, such as a node's match.
			case n.Kind == yaml.SequenceNode && child.Kind == yaml.MappingNode && len(child.Content) > 1:
				walk(child, path+"["+child.Content[1].Value+"]", key)
			case n.Kind != yaml.MappingNode:
				walk(child, path, key)
			}
		}
		if n.Kind != yaml.ScalarNode {
			return
		}
		value := n.Value
		flag, _, isArgument := strings.Cut(value, "=")
		if u, err := url.Parse(value); isSecret(key) || isArgument && isSecret(flag) || err == nil && u.User != nil {
			if !slices.Contains(*secrets, value) {
				*secrets = append(*secrets, value)
			}
			value = fmt.Sprintf("(secret %d)", slices.Index(*secrets, value)+1)
		}
		text = fmt.Appendf(text, "%s: %s\n", strings.TrimPrefix(path, "."), value)
	}
	walk(&doc, "", "")
	return text
}
