package operator

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/prole-image/prole-image/internal/lib/filesum"
	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/project/lock"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/revision"
)

// Applying is one run of `apply`.
type Applying struct {
	// Nodes are those that answer, servers first. Silent names the members that do not.
	Nodes  []Target
	Silent []string
	// Arches are those of all members.
	Arches  []string
	History protocol.History

	op      *Operator
	cluster cluster
	// whole is false for a run that is for one node.
	whole   bool
	lock    protocol.ApplyLock
	content revision.Digest
	files   Files
}

// Target is a member, and what the revision would do to it.
type Target struct {
	Name    string
	Preview protocol.Preview
	peer    protocol.Peer
	// revision is the file that this node is given. An agent's lacks what only servers need.
	revision revision.Digest
}

// Files opens, by digest, what a revision names.
type Files map[revision.Digest]func() (io.ReadCloser, error)

// Add carries data.
func (f Files) Add(data []byte) revision.Digest {
	digest := revision.Sum(data)
	//nolint:unparam // a file's may fail
	f[digest] = func() (io.ReadCloser, error) { return io.NopCloser(bytes.NewReader(data)), nil }
	return digest
}

// AddFile carries a local file.
func (f Files) AddFile(path string) (revision.Digest, error) {
	sum, err := filesum.Of(path)
	if err != nil {
		return "", err
	}
	digest := revision.Digest(sum)
	f[digest] = func() (io.ReadCloser, error) { return os.Open(path) }
	return digest, nil
}

// uploadTimeout is for a large file over slow Wi-Fi.
const uploadTimeout = 30 * time.Minute

// StartApply looks at the cluster. node is one member's name, or "" for all.
func (o *Operator) StartApply(ctx context.Context, node string) (*Applying, error) {
	c, err := o.current(ctx)
	if err != nil {
		return nil, err
	}
	a := &Applying{op: o, cluster: c, whole: node == ""}
	a.History, err = protocol.GetHistory.Call(ctx, o.Credential, c.server, protocol.None{})
	if err != nil {
		return nil, err
	}
	for _, name := range c.serversFirst() {
		p, arch := c.machine(name), c.member(name).Arch
		if p != nil {
			arch = cmp.Or(o.statusOf(ctx, *p).Arch, arch)
		}
		if slices.Contains([]string{"amd64", "arm64", "arm"}, arch) && !slices.Contains(a.Arches, arch) {
			a.Arches = append(a.Arches, arch)
		}
		switch {
		case !a.whole && name != node:
		case p == nil:
			a.Silent = append(a.Silent, name)
		default:
			a.Nodes = append(a.Nodes, Target{Name: name, peer: *p})
		}
	}
	if len(a.Nodes) == 0 {
		return nil, hint.With(fmt.Errorf("no member of the name %s answers", node), "`prole-image status` lists them")
	}
	return a, nil
}

// ClusterID is that of the cluster that is changed.
func (a *Applying) ClusterID() string { return a.cluster.id }

// Number is the revision's.
func (a *Applying) Number() int { return a.lock.Number }

// Overtaken reports a revision that was begun from another copy of the config, and that this run would overwrite.
func (a *Applying) Overtaken() error {
	if h := a.History; h.Issued.Number > a.op.Lock.Revision {
		return hint.With(fmt.Errorf("%s applied revision %d on %s, and %s knows only of revision %d",
			h.By, h.Issued.Number, h.At.Local().Format("2 Jan 2006 at 15:04"), lock.FileName, a.op.Lock.Revision),
			"fetch their config and %s first; or, to replace their changes with yours, add --overwrite", lock.FileName)
	}
	return nil
}

// Preview signs the revision, gives each node its files, and asks what it would do. It changes no node's settings.
func (a *Applying) Preview(ctx context.Context, content revision.Content, files Files) error {
	number := max(a.History.Issued.Number, a.op.Lock.Revision) + 1
	r := revision.Revision{Number: number, ClusterID: a.ClusterID(), Content: content}
	forServers, forAgents, err := r.SignByRole(a.op.Credential)
	if err != nil {
		return err
	}
	a.files, a.content = files, content.Digest()
	ref := protocol.RevisionRef{Number: r.Number, Digest: files.Add(forServers)}
	a.lock = protocol.ApplyLock{RevisionRef: ref, After: a.History.Issued}
	agents := files.Add(forAgents)
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(8)
	for i := range a.Nodes {
		group.Go(func() (err error) {
			t := &a.Nodes[i]
			t.revision = agents
			if t.peer.Holder.IsServer() {
				t.revision = a.lock.Digest
			}
			t.Preview, err = a.preview(ctx, *t, content)
			if err != nil {
				err = fmt.Errorf("nothing was changed, as %s says: %w", t.Name, err)
			}
			return hint.With(err, "fix that, and run this again")
		})
	}
	// Servers label the Node from the revision, so they get it even when it is for another.
	for _, p := range a.cluster.serving() {
		if !a.whole {
			group.Go(func() error { return errors.Join(a.send(ctx, p, a.lock.Digest), a.send(ctx, p, agents)) })
		}
	}
	return group.Wait()
}

func (a *Applying) preview(ctx context.Context, t Target, content revision.Content) (protocol.Preview, error) {
	p, request := t.peer, protocol.Applying{Digest: t.revision}
	// The node asks for the revision, and then for what that names.
	for range 3 {
		preview, err := protocol.PreviewApply.CallWithin(ctx, requestTimeout, a.op.Credential, p, request)
		if err != nil || len(preview.Lacks) == 0 {
			return preview, err
		}
		for _, digest := range preview.Lacks {
			serversOnly := digest == content.Addons || digest == a.lock.Digest && digest != t.revision
			if a.files[digest] == nil || serversOnly && !p.Holder.IsServer() {
				return preview, errors.New("it asks for a file that is not its to have")
			}
			if err := a.send(ctx, p, digest); err != nil {
				return preview, err
			}
		}
	}
	return protocol.Preview{}, errors.New("it does not keep the files that it is sent")
}

func (a *Applying) send(ctx context.Context, p protocol.Peer, digest revision.Digest) error {
	file, err := a.files[digest]()
	if err != nil {
		return err
	}
	defer file.Close()
	ctx, cancel := context.WithTimeout(ctx, uploadTimeout)
	defer cancel()
	_, err = protocol.PutFile.Send(ctx, a.op.Credential, p, protocol.File{Digest: digest}, file)
	return err
}

// Changes reports whether any node that answers would change.
func (a *Applying) Changes() bool {
	return slices.ContainsFunc(a.Nodes, func(t Target) bool { return !t.Preview.Empty() })
}

// Needed reports whether there is anything to do, if only for the nodes that are off or join later.
func (a *Applying) Needed() bool { return a.Changes() || a.whole && a.History.Content != a.content }
