package operator

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/shared/protocol"
)

const (
	// updateTimeout is above the node's own limits on apt and dpkg.
	updateTimeout = 8 * time.Hour
	// installLock is how long a server's lock holds for an install. The server gives it back once that has ended.
	installLock = time.Hour
	// healthyWithin is for a look that has missed a machine.
	healthyWithin = time.Minute
)

// NodeUpdate is what an update has found or done on one node.
type NodeUpdate struct {
	Name string
	protocol.UpdateResult
	// Err says why the node has been left unchanged.
	Err error

	peer protocol.Peer
}

// Update updates the OS packages of one machine, or with no name of every member in turn, and reports each node as it
// ends. It goes on past one that is left unchanged, and stops at one whose install fails or that is not healthy after.
func (o *Operator) Update(ctx context.Context, name string, dryRun bool, how Rolling, report func(NodeUpdate)) error {
	nodes, err := o.nodesToUpdate(ctx, name, dryRun)
	if err != nil {
		return err
	}
	how.Tell("Looking for updates")
	nodes = each(nodes, func(n NodeUpdate) NodeUpdate {
		if n.Err == nil {
			n.UpdateResult, n.Err = o.runUpdate(ctx, n.peer, protocol.Update{DryRun: dryRun}, how)
			n.Err = cmp.Or(n.Err, n.failure())
		}
		return n
	})
	names, unchanged := make([]string, len(nodes)), []string{}
	for i, n := range nodes {
		names[i] = n.Name
		if errors.Is(n.Err, protocol.ErrUnknownCall) && !dryRun {
			return hint.With(fmt.Errorf("nothing was updated, as %s has an older release", n.Name), applyFirst)
		}
	}
	err = o.roll(ctx, how, names, func(i int) (task, error) {
		n := &nodes[i]
		// The install and the reboot each take the lock, so that the quorum is looked at again in between.
		return task{
			begin: func(ctx context.Context) error {
				if dryRun || n.Err != nil || !n.Needed() {
					return ctx.Err()
				}
				return o.updateNode(ctx, n, name == "", how)
			},
			await: func(context.Context) error {
				if n.Err != nil {
					unchanged = append(unchanged, n.Name)
				}
				report(*n)
				return nil
			},
		}, nil
	})
	if err == nil && len(unchanged) > 0 {
		return hint.With(fmt.Errorf("%s cannot be updated", strings.Join(unchanged, ", ")),
			"fix what is said above, and run this again")
	}
	return err
}

const applyFirst = "run `prole-image apply` first"

func (n NodeUpdate) failure() error {
	if n.Failure == nil {
		return nil
	}
	return hint.With(fmt.Errorf("%s (%s)", n.Failure.Message, n.Failure.Code),
		"%s", strings.ReplaceAll(n.Failure.Next, "NODE", n.Name))
}

func (o *Operator) nodesToUpdate(ctx context.Context, name string, dryRun bool) (nodes []NodeUpdate, _ error) {
	if name != "" {
		p, err := o.Machine(ctx, name)
		return []NodeUpdate{{Name: p.Hello.Name, peer: p}}, err
	}
	c, err := o.current(ctx)
	if err != nil {
		return nil, err
	}
	if err := c.allHealthy(); err != nil && !dryRun {
		return nil, hint.With(fmt.Errorf("nothing was updated, as %w", err), updateByName)
	}
	for _, name := range c.serversFirst() {
		if p := c.machine(name); p != nil {
			nodes = append(nodes, NodeUpdate{Name: name, peer: *p})
		} else {
			nodes = append(nodes, NodeUpdate{Name: name, Err: hint.With(errors.New("it does not answer"), seeStatus)})
		}
	}
	return nodes, nil
}

const updateByName = "bring it back or remove it; or update the others by name"

// updateNode installs, and reboots if that needs it. It sets n.Err if the node is left unchanged.
func (o *Operator) updateNode(ctx context.Context, n *NodeUpdate, amongAll bool, how Rolling) error {
	var back backCheck
	if !amongAll {
		back = o.backAsBefore(ctx, n.peer)
	} else if err := until(ctx, healthyWithin, func(ctx context.Context) error {
		c, err := o.lookFor(ctx, n.peer.Holder.ClusterID, anyMember)
		back = o.memberAgain(c, n.Name)
		return cmp.Or(err, c.allHealthy())
	}); err != nil {
		return hint.With(err, updateByName)
	}
	how.Tell("Updating " + n.Name)
	var failed error
	if err := o.do(ctx, how, task{
		peer: n.peer, why: "an update", down: installLock,
		begin: func(ctx context.Context) (err error) {
			n.UpdateResult, err = o.runUpdate(ctx, n.peer, protocol.Update{Install: true}, how)
			failed = n.failure()
			return err
		},
		await: func(ctx context.Context) error {
			if failed != nil {
				return nil //nolint:nilerr // the outcome is known, so the lock is given back
			}
			return awaitBack(ctx, n.Name, how.Timeout, func(ctx context.Context) error {
				p, s, err := o.findAgain(ctx, n.peer)
				n.peer = p
				// What the install has broken may be just what the reboot fixes.
				if err != nil || n.Reboot != "" {
					return err
				}
				return back(ctx, s)
			})
		},
	}); err != nil {
		return err
	}
	switch {
	case failed != nil && !n.Unfinished:
		n.Err = failed
		return nil
	case failed != nil || n.Reboot == "":
		return failed
	}
	t, err := o.reboot(ctx, n.peer, how, back)
	if err != nil {
		return err
	}
	return o.do(ctx, how, t)
}

// runUpdate has the node's unit run once. The machine may reboot meanwhile, or be silent for how.Timeout.
func (o *Operator) runUpdate(ctx context.Context, p protocol.Peer, u protocol.Update, how Rolling,
) (result protocol.UpdateResult, failed error) {
	u.ID = rand.Text()
	heard, began := time.Now(), false
	err := until(ctx, updateTimeout, func(ctx context.Context) (err error) {
		result, err = protocol.UpdateOS.CallWithin(ctx, time.Minute, o.Credential, p, u)
		switch {
		case result.Done:
		case err == nil:
			heard, began = time.Now(), true
			return errors.New("apt has not ended")
		case errors.Is(err, protocol.ErrUnknownCall):
			failed = hint.With(err, applyFirst)
		case protocol.Refused(err) && !began:
			failed = err
		case time.Since(heard) > how.Timeout:
			failed = hint.With(fmt.Errorf("%s is not back after %v: %w", p.Hello.Name, how.Timeout, err),
				"check its power and its cable; it finishes an install by itself")
		default:
			p, _, _ = o.findAgain(ctx, p) // the next call tells
			return err
		}
		return nil
	})
	return result, cmp.Or(failed, err)
}
