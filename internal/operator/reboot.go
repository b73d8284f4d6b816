package operator

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"time"

	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/shared/protocol"
)

// RebootAll reboots every member, servers first, and stops at the first that does not return.
func (o *Operator) RebootAll(ctx context.Context, how Rolling) error {
	c, err := o.current(ctx)
	if err != nil {
		return err
	}
	if err := c.allHealthy(); err != nil {
		return hint.With(fmt.Errorf("nothing was rebooted, as %w", err),
			"bring it back or remove it; or reboot the others by name")
	}
	names := c.serversFirst()
	return o.roll(ctx, how, names, func(i int) (task, error) {
		return o.reboot(ctx, *c.machine(names[i]), how, o.memberAgain(c, names[i]))
	})
}

// Reboot reboots one machine. A healthy member is waited for until it is so again; any other, until it answers.
func (o *Operator) Reboot(ctx context.Context, name string, how Rolling) error {
	p, err := o.Machine(ctx, name)
	if err != nil {
		return err
	}
	t, err := o.reboot(ctx, p, how, o.backAsBefore(ctx, p))
	if err != nil {
		return err
	}
	return o.do(ctx, how, t)
}

// A backCheck reports why a machine that has booted, and has this status, is not back yet.
type backCheck func(context.Context, protocol.Status) error

// backAsBefore asks nothing of a machine that is not a healthy member now.
func (o *Operator) backAsBefore(ctx context.Context, p protocol.Peer) backCheck {
	if h := p.Holder; h.ClusterID != "" {
		c, err := o.lookFor(ctx, h.ClusterID, named(h.Name))
		if err == nil && (c.healthy(h.Name) == nil || p.Hello.Serving) {
			return o.memberAgain(c, h.Name)
		}
	}
	return func(context.Context, protocol.Status) error { return nil }
}

func (o *Operator) memberAgain(before cluster, name string) backCheck {
	return func(ctx context.Context, s protocol.Status) error {
		if s.State != protocol.StateJoined {
			return notJoined(s)
		}
		c, err := o.lookFor(ctx, before.id, named(name))
		if err == nil && c.member(name).Cordoned && !before.member(name).Cordoned {
			return errors.New("it is still cordoned")
		}
		return cmp.Or(err, c.healthy(name))
	}
}

// reboot is the task that ends when the machine tells of another boot, and back accepts it.
func (o *Operator) reboot(ctx context.Context, p protocol.Peer, how Rolling, back backCheck) (task, error) {
	name := p.Hello.Name
	before, err := protocol.GetStatus.Call(ctx, o.Credential, p, protocol.None{})
	if err != nil {
		return task{}, hint.With(fmt.Errorf("%s does not answer: %w", name, err), "check its power and its cable")
	}
	return task{
		// The drain goes on if the wait is given up.
		peer: p, why: "a reboot", down: o.Project.Config.Drain.Timeout + undoMargin + how.Timeout,
		begin: func(ctx context.Context) error {
			how.Tell("Rebooting " + name)
			if _, err := protocol.Reboot.Call(ctx, o.Credential, p, protocol.None{}); err != nil {
				return fmt.Errorf("reboot %s: %w", name, err)
			}
			return nil
		},
		await: func(ctx context.Context) error { return o.awaitBoot(ctx, p, before, how, back) },
	}, nil
}

func (o *Operator) awaitBoot(ctx context.Context, p protocol.Peer, before protocol.Status,
	how Rolling, back backCheck) error {
	name, began := p.Hello.Name, time.Now()
	if err := awaitBack(ctx, name, how.Timeout, func(ctx context.Context) error {
		_, s, err := o.findAgain(ctx, p)
		if err != nil || s.BootID == before.BootID {
			return cmp.Or(err, errors.New("it has not gone down"))
		}
		if before.Key != "" && s.Key != "" && s.Key != before.Key {
			return errors.New("only another machine of that name answers")
		}
		return back(ctx, s)
	}); err != nil {
		return err
	}
	how.Tell(fmt.Sprintf("%s is back after %v", name, time.Since(began).Round(time.Second)))
	return nil
}

// Install has a machine move its system onto a disk. It waits for the boot from there, and for a member to join.
func (o *Operator) Install(ctx context.Context, p protocol.Peer, disk protocol.Disk, how Rolling) error {
	before, err := protocol.GetStatus.Call(ctx, o.Credential, p, protocol.None{})
	if err != nil {
		return err
	}
	back := func(_ context.Context, s protocol.Status) error {
		if before.State == protocol.StateJoined && s.State != protocol.StateJoined {
			return notJoined(s)
		}
		return nil
	}
	return o.do(ctx, how, task{
		peer: p, why: "an install", down: o.Project.Config.Drain.Timeout + 2*how.Timeout,
		begin: func(ctx context.Context) error {
			how.Tell("Draining, and copying the system. This takes minutes.")
			claim := protocol.Claim{Disk: disk.Name, Fingerprint: disk.Fingerprint}
			_, err := protocol.Install.CallWithin(ctx, how.Timeout, o.Credential, p, claim)
			// On a tailnet the machine is out of reach from when it begins.
			if _, cut := errors.AsType[*net.OpError](err); cut && o.Tailnet != nil {
				return nil
			}
			return err
		},
		await: func(ctx context.Context) error {
			how.Tell("Rebooting " + p.Hello.Name)
			return o.awaitBoot(ctx, p, before, how, back)
		},
	})
}
