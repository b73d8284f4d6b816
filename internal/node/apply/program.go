//go:build linux

package apply

import (
	"context"
	"io/fs"
	"maps"
	"os"

	"github.com/prole-image/prole-image/internal/lib/filesum"
	"github.com/prole-image/prole-image/internal/shared/paths"
	"github.com/prole-image/prole-image/internal/shared/revision"
)

// ownProgram is the digest of the node binary, as long as that is the same file.
type ownProgram struct {
	file   fs.FileInfo
	digest revision.Digest
}

// skipOwnProgram takes the node binary out of a revision if the node has it already, so that it is neither sent nor
// compared again at each plan. The data disk still gets its copy, for a reflash and for the nodes that are off.
func (r *Revisions) skipOwnProgram(ctx context.Context, rev *revision.Revision) error {
	arch, store, known := r.State.Manifest.Arch, r.State.Store.Revisions(), r.program
	wanted := rev.Binaries[arch]
	f, err := os.Open(r.Host.Path(paths.NodeBinary))
	if err != nil {
		return nil //nolint:nilerr // the plan puts one there
	}
	defer f.Close()
	if err := r.Loop.Await(ctx, "reading its own program", planTimeout, func(context.Context) error {
		if known.read(f); known.digest != wanted || wanted == "" || len(store.Lacks(wanted)) == 0 {
			return nil
		}
		return store.Put(wanted, f)
	}); err != nil {
		return err
	}
	if r.program = known; known.digest == wanted {
		rev.Binaries = maps.Clone(rev.Binaries)
		delete(rev.Binaries, arch)
	}
	return nil
}

// read leaves no digest for a file that cannot be read.
func (p *ownProgram) read(f *os.File) {
	now, err := f.Stat()
	if err == nil && p.digest != "" && os.SameFile(p.file, now) && p.file.ModTime().Equal(now.ModTime()) {
		return
	}
	sum, _ := filesum.Of(f.Name())
	*p = ownProgram{now, revision.Digest(sum)}
}
