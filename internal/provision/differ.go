package provision

import (
	"bytes"
	"io"
	"io/fs"
	"os"
	"slices"
	"strings"

	"github.com/prole-image/prole-image/internal/lib/filesum"
	"github.com/prole-image/prole-image/internal/provision/draft"
	"github.com/prole-image/prole-image/internal/provision/record"
	"github.com/prole-image/prole-image/internal/shared/plan"
)

// differing drops the changes that would leave tree as it is. The record alone is no reason to write.
func differing(tree plan.Tree, changes []plan.Change, fatDir string) []plan.Change {
	changes = slices.DeleteFunc(changes, func(c plan.Change) bool {
		info, err := tree.Lstat(draft.Name(c.Path))
		if err != nil || c.Op == plan.OpRemove {
			return false
		}
		if c.Op == plan.OpSymlink {
			target, _ := tree.ReadLink(draft.Name(c.Path))
			return target == c.Target
		}
		const modeBits = fs.ModePerm | fs.ModeSetuid | fs.ModeSetgid | fs.ModeSticky
		uid, gid := draft.Owner(info)
		onFAT := fatDir != "" && strings.HasPrefix(c.Path, fatDir+"/")
		if !onFAT && (info.Mode()&modeBits != c.Mode || uid != c.UID || gid != c.GID) {
			return false
		}
		if c.Op == plan.OpMkdir {
			return info.IsDir()
		}
		return info.Mode().IsRegular() && sameContent(tree, c)
	})
	if len(changes) == 1 && changes[0].Path == record.Path {
		return nil
	}
	return changes
}

func sameContent(tree plan.Tree, c plan.Change) bool {
	have, want := digest(tree.Open(draft.Name(c.Path))), digest(io.NopCloser(bytes.NewReader(c.Data)), nil)
	if c.Source != "" {
		want = digest(os.Open(c.Source))
	}
	return have != "" && have == want
}

// digest is empty for what cannot be read.
func digest(f io.ReadCloser, err error) string {
	if err != nil {
		return ""
	}
	defer f.Close()
	sum, _ := filesum.Read(f)
	return sum
}
