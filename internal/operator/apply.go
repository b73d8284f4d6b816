package operator

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"slices"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sync/semaphore"

	"github.com/prole-image/prole-image/internal/lib/filesum"
	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/project/lock"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/reason"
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
	// uploads keeps the files that are on their way few enough for each to arrive in time.
	uploads *semaphore.Weighted
}

// Target is a member, and what the revision would do to it.
type Target struct {
	Name      string
	Preview   protocol.Preview
	Unapplied []Unapplied
	peer      protocol.Peer
	// status is from before the change, and then from after it.
	status protocol.Status
	// first is true for an agent that tries its kind of change before the others.
	first bool
	// revision is the file that this node is given. An agent's lacks what only servers need.
	revision revision.Digest
}

// Failures are the packages and host settings that the node has been given, and has not put in force.
func (t Target) Failures() []protocol.Problem {
	return slices.DeleteFunc(slices.Clone(t.status.Warnings), func(w protocol.Problem) bool {
		return w.Code != reason.PackagesFailed && w.Code != reason.HostSettingFailed
	})
}

// Files opens, by digest, what a revision names.
type Files map[revision.Digest]func() (io.ReadCloser, error)

func (f Files) Add(data []byte) revision.Digest {
	digest := revision.Sum(data)
	//nolint:unparam // a file's may fail
	f[digest] = func() (io.ReadCloser, error) { return io.NopCloser(bytes.NewReader(data)), nil }
	return digest
}

// AddExtra adds one of the config's files.
func (f Files) AddExtra(file config.File) (revision.Digest, error) {
	if file.Source == "" {
		return f.Add([]byte(file.Content)), nil
	}
	sum, err := filesum.Of(file.Source)
	if err != nil {
		return "", err
	}
	digest := revision.Digest(sum)
	f[digest] = func() (io.ReadCloser, error) { return os.Open(file.Source) }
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
	a := &Applying{op: o, cluster: c, whole: node == "", uploads: semaphore.NewWeighted(8)}
	a.History, err = protocol.GetHistory.Call(ctx, o.Credential, c.server, protocol.None{})
	if err != nil {
		return nil, err
	}
	for _, t := range each(c.serversFirst(), func(name string) Target {
		if p := c.machine(name); p != nil {
			return Target{Name: name, peer: *p, status: o.statusOf(ctx, *p)}
		}
		return Target{Name: name}
	}) {
		arch := cmp.Or(t.status.Arch, c.member(t.Name).Arch)
		if slices.Contains([]string{"amd64", "arm64", "arm"}, arch) && !slices.Contains(a.Arches, arch) {
			a.Arches = append(a.Arches, arch)
		}
		switch {
		case !a.whole && t.Name != node:
		case c.machine(t.Name) == nil:
			a.Silent = append(a.Silent, t.Name)
		default:
			a.Nodes = append(a.Nodes, t)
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
	want, err := readWanted(a.op.Project.Config, a.op.Lock, a.Arches)
	if err != nil {
		return err
	}
	a.files, a.content = files, content.Digest()
	ref := protocol.RevisionRef{Number: r.Number, Digest: files.Add(forServers)}
	a.lock = protocol.ApplyLock{RevisionRef: ref, After: a.History.Issued}
	agents := files.Add(forAgents)
	group, ctx := errgroup.WithContext(ctx)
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
			t.Unapplied = want.unapplied(t.status, t.Preview.Built)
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
	if err := a.send(ctx, p, t.revision); err != nil {
		return protocol.Preview{}, err
	}
	// The node asks for those of its files that it lacks.
	for range 2 {
		preview, err := protocol.PreviewApply.CallWithin(ctx, requestTimeout, a.op.Credential, p, request)
		if err != nil || len(preview.Lacks) == 0 {
			return preview, err
		}
		for _, digest := range preview.Lacks {
			if a.files[digest] == nil {
				return preview, errors.New("it asks for a file that is not its to have")
			}
			if name := p.Holder.Name; !p.Holder.IsServer() {
				if err := content.Permits(digest, name, a.History.Hardware.Of(name, t.status.IDs)); err != nil {
					return preview, err
				}
			}
			if err := a.send(ctx, p, digest); err != nil {
				return preview, err
			}
		}
	}
	return protocol.Preview{}, errors.New("it does not keep the files that it is sent")
}

func (a *Applying) send(ctx context.Context, p protocol.Peer, digest revision.Digest) error {
	if err := a.uploads.Acquire(ctx, 1); err != nil {
		return err
	}
	defer a.uploads.Release(1)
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

func (a *Applying) Changes() bool {
	return slices.ContainsFunc(a.Nodes, func(t Target) bool { return !t.Preview.Empty() })
}

// Needed reports whether there is anything to do, if only for the nodes that are off or join later.
func (a *Applying) Needed() bool { return a.Changes() || a.whole && a.History.Content != a.content }

// undoMargin is how long after its deadline a node may take to be back with the old settings.
const undoMargin = 5 * time.Minute

// KeepsQuorum fails if the run would be refused a server's restart, as things are now.
func (a *Applying) KeepsQuorum(ctx context.Context, how Rolling) error {
	for _, t := range a.Nodes {
		if !t.stops() {
			continue
		}
		if _, err := a.op.lockStop(ctx, t.peer, protocol.Stop{DryRun: true, Force: how.Force}); err != nil {
			return fmt.Errorf("nothing was changed: %w", err)
		}
	}
	return nil
}

func (t Target) stops() bool { return !t.Preview.Empty() && t.Preview.MayStopK3s() }

// Run changes the servers one after another, and then the agents in batches. It stops at the first that fails.
func (a *Applying) Run(ctx context.Context, how Rolling) (err error) {
	a.lock.For = how.Timeout + undoMargin
	if err := a.onServer(ctx, how.Timeout, protocol.ClaimApply); err != nil {
		next := "see how the servers are with `prole-image status`"
		if protocol.Refused(err) {
			next = "agree with the other operator"
		}
		return hint.With(fmt.Errorf("nothing was changed: %w", err), "%s, and run this again", next)
	}
	defer func() {
		if err != nil {
			// If no server hears this, the apply lock runs out by itself.
			_ = a.onServer(context.WithoutCancel(ctx), 15*time.Second, protocol.EndApply)
		}
	}()
	a.op.Lock.Revision = a.lock.Number
	if err := a.op.Lock.Save(); err != nil {
		return err
	}
	a.order()
	var names []string
	for _, t := range a.Nodes {
		names = append(names, t.Name)
	}
	if err := a.op.rollBatches(ctx, how, names, func(from int) (batch []task, _ error) {
		if err := a.onServer(ctx, how.Timeout, protocol.ClaimApply); err != nil {
			return nil, err
		}
		for i := range a.batchSize(ctx, a.Nodes[from:], how) {
			batch = append(batch, a.change(&a.Nodes[from+i], how))
		}
		return batch, nil
	}); err != nil {
		return err
	}
	if a.whole {
		a.lock.Content = a.content
	}
	return a.onServer(ctx, how.Timeout, protocol.EndApply)
}

// onServer waits until a server is up, and makes a call about the apply lock to the first that takes it.
func (a *Applying) onServer(ctx context.Context, timeout time.Duration,
	e protocol.Endpoint[protocol.ApplyLock, protocol.None]) error {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	call := func(p protocol.Peer) error {
		_, err := e.Call(ctx, a.op.Credential, p, a.lock)
		return err
	}
	if err := call(a.cluster.server); err == nil {
		return nil
	}
	if err := until(ctx, timeout, func(ctx context.Context) error {
		c, err := a.op.lookFor(ctx, a.ClusterID(), noMember)
		if err == nil {
			a.cluster = c
		}
		return err
	}); err != nil {
		return err
	}
	return a.cluster.onAnyServer(call)
}

func (a *Applying) change(t *Target, how Rolling) task {
	o, began, wait := a.op, time.Now(), how.Timeout+undoMargin
	if t.Preview.Reboot {
		wait += o.Project.Config.Drain.Timeout + undoMargin
	}
	failed := func(err error) error {
		return hint.With(err, "read `prole-image logs %s`, fix the config, and run this again; "+
			"the nodes before it have the change", t.Name)
	}
	change := task{peer: t.peer, why: "a new config"}
	if t.stops() {
		change.down = wait
	}
	change.begin = func(ctx context.Context) error {
		if !t.Preview.Empty() {
			how.Tell("Changing " + t.Name)
		}
		call, cancel := context.WithTimeout(ctx, time.Minute)
		defer cancel()
		request := protocol.Applying{Digest: t.revision, Timeout: how.Timeout}
		_, err := protocol.TryApply.Call(call, o.Credential, t.peer, request)
		// A change of the network may take the answer with it.
		if _, cut := errors.AsType[*net.OpError](err); t.Preview.Empty() || !cut && call.Err() == nil {
			return failed(err)
		}
		return nil
	}
	change.await = func(ctx context.Context) error {
		if t.Preview.Empty() {
			return nil
		}
		before := t.Failures()
		err := a.follow(ctx, t, wait)
		// A node that has had a new program first takes the rest by itself, and then keeps what fails.
		if now := t.Failures(); err == nil && len(now) > len(before) {
			err = errors.New(now[len(now)-1].Message)
		}
		if err == nil && t.peer.Holder.IsServer() && t.stops() {
			err = o.awaitHealthy(ctx, a.ClusterID(), t.Name, how.Timeout)
		}
		if err == nil {
			how.Tell(fmt.Sprintf("%s is healthy with it after %v", t.Name, time.Since(began).Round(time.Second/10)))
		}
		return failed(err)
	}
	return change
}

// follow confirms a change once the node says that it is healthy, which also shows that it is in reach.
func (a *Applying) follow(ctx context.Context, t *Target, wait time.Duration) error {
	var undone error
	number := a.lock.Number
	confirm := func(p protocol.Peer) error {
		_, err := protocol.ConfirmApply.Call(ctx, a.op.Credential, p, protocol.Trial{Number: number})
		return err
	}
	// The node answers this after its next pass, which is all that the quietest changes need.
	if len(t.Preview.Restarts) == 0 && !t.stops() {
		_ = confirm(t.peer)
	}
	err := until(ctx, wait, func(ctx context.Context) error {
		p, s, err := a.op.findAgain(ctx, t.peer)
		if err == nil && p.Holder.KeyID != t.peer.Holder.KeyID {
			return errors.New("it has not read its data disk yet")
		}
		if on := s.Trial; err == nil && on != nil && on.Healthy && !on.Unattended {
			if err = confirm(p); err == nil {
				s, err = protocol.GetStatus.Call(ctx, a.op.Credential, p, protocol.None{})
			}
		}
		switch {
		case err != nil:
			return err
		case s.Undone != nil && s.Undone.Number == number:
			undone = errors.New("it has undone the change, as " + s.Undone.Why)
			return nil
		case s.Trial == nil && s.Revision == number && s.State == protocol.StateJoined:
			t.status = s
			return nil
		case s.Reason != nil:
			return errors.New(s.Reason.Message)
		}
		return errors.New("it is not healthy with the change yet")
	})
	return cmp.Or(undone, err)
}

// Failed reports the nodes' Failures.
func (a *Applying) Failed() (all error) {
	for _, t := range a.Nodes {
		for _, f := range t.Failures() {
			err := fmt.Errorf("%s: %s (%s)", t.Name, f.Message, f.Code)
			all = errors.Join(all, hint.With(err, "%s", strings.ReplaceAll(f.Next, "NODE", t.Name)))
		}
	}
	return all
}
