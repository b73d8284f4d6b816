package operator

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"time"

	"github.com/prole-image/prole-image/internal/config"
	"github.com/prole-image/prole-image/internal/hint"
	"github.com/prole-image/prole-image/internal/protocol"
)

// Rebooting says how machines are rebooted.
type Rebooting struct {
	// Patience is how long each may take to return.
	Patience time.Duration
	// Force reboots a server although another is down.
	Force bool
	Tell  func(string)
}

// RebootAll reboots every member, servers first, and stops at the first that does not return.
func (o *Operator) RebootAll(ctx context.Context, how Rebooting) error {
	c, err := o.current(ctx)
	if err != nil {
		return err
	}
	for _, m := range c.members {
		if err := c.sound(m.Name); err != nil {
			return hint.With(fmt.Errorf("nothing was rebooted, as %w", err), "bring it back or remove it; or reboot the others by name")
		}
	}
	slices.SortStableFunc(c.members, func(a, b protocol.Member) int { return cmp.Compare(b.Role, a.Role) })
	for i, m := range c.members {
		if err := o.rebootMember(ctx, c.server.Holder.ClusterID, m.Name, how); err != nil {
			return fmt.Errorf("stopped at %s, after %d of %d: %w", m.Name, i, len(c.members), err)
		}
	}
	return nil
}

// Reboot reboots one machine. One that is a sound member is waited for until it is so again; any other, until it answers.
func (o *Operator) Reboot(ctx context.Context, name string, how Rebooting) error {
	p, err := o.Machine(ctx, name)
	if err != nil {
		return err
	}
	c, err := o.look(ctx, p.Holder.ClusterID)
	if err == nil && (c.sound(p.Holder.Name) == nil || p.Hello.Serving) {
		return o.rebootMember(ctx, p.Holder.ClusterID, p.Holder.Name, how)
	}
	return o.reboot(ctx, p, how, func(context.Context, protocol.Status) error { return nil })
}

func (o *Operator) rebootMember(ctx context.Context, clusterID, name string, how Rebooting) error {
	c, err := o.look(ctx, clusterID)
	if err != nil {
		return err
	}
	before, p := c.member(name), c.machine(name)
	if p == nil {
		return hint.With(fmt.Errorf("%s does not answer", name), "check its power and its cable")
	}
	for _, other := range c.members {
		if err := c.sound(other.Name); err != nil && other.Name != name && other.Role == config.RoleServer && before.Role == config.RoleServer && !how.Force {
			return hint.With(fmt.Errorf("two servers would be down, as %w", err), "bring that one back first, or add --force")
		}
	}
	return o.reboot(ctx, *p, how, func(ctx context.Context, s protocol.Status) error {
		if s.State != protocol.StateJoined {
			return fmt.Errorf("it is %s at the step %s", s.State, s.Step)
		}
		c, err := o.look(ctx, clusterID)
		if err == nil && c.member(name).Cordoned && !before.Cordoned {
			return errors.New("it is still cordoned")
		}
		return cmp.Or(err, c.sound(name))
	})
}

// reboot gives the order, and waits until the machine tells of another boot and back accepts it.
func (o *Operator) reboot(ctx context.Context, p protocol.Peer, how Rebooting, back func(context.Context, protocol.Status) error) error {
	name := p.Hello.Name
	before, err := protocol.GetStatus.Call(ctx, o.Credential, p, protocol.None{})
	if err != nil {
		return err
	}
	how.Tell("Rebooting " + name)
	if _, err := protocol.Reboot.Call(ctx, o.Credential, p, protocol.None{}); err != nil {
		return fmt.Errorf("reboot %s: %w", name, err)
	}
	return o.awaitBoot(ctx, p, before, how, back)
}

func (o *Operator) awaitBoot(ctx context.Context, p protocol.Peer, before protocol.Status, how Rebooting, back func(context.Context, protocol.Status) error) error {
	name, began := p.Hello.Name, time.Now()
	ctx, cancel := context.WithTimeout(ctx, how.Patience)
	defer cancel()
	if err := until(ctx, func() error {
		_, s, err := o.findAgain(ctx, p)
		if err != nil || s.BootID == before.BootID {
			return cmp.Or(err, errors.New("it has not gone down"))
		}
		return back(ctx, s)
	}); err != nil {
		return hint.With(fmt.Errorf("%s is not back after %v: %w", name, how.Patience, err), "see how it is with `prole-image status`")
	}
	how.Tell(fmt.Sprintf("%s is back after %v", name, time.Since(began).Round(time.Second)))
	return nil
}

// Install has a machine move its system onto a disk, and waits until it has booted from there, and is a member again if it was one.
func (o *Operator) Install(ctx context.Context, p protocol.Peer, disk protocol.Disk, how Rebooting) error {
	before, err := protocol.GetStatus.Call(ctx, o.Credential, p, protocol.None{})
	if err != nil {
		return err
	}
	if c, err := o.look(ctx, p.Holder.ClusterID); err == nil && c.spare(p.Holder.Name) != nil {
		return c.spare(p.Holder.Name)
	}
	how.Tell("Draining, and copying the system. This takes minutes.")
	call, cancel := context.WithTimeout(ctx, how.Patience)
	defer cancel()
	_, err = protocol.Install.Call(call, o.Credential, p, protocol.Claim{Disk: disk.Name, Fingerprint: disk.Fingerprint})
	// On a tailnet the machine is out of reach from when it begins.
	if _, cut := errors.AsType[*net.OpError](err); err != nil && (!cut || !o.tailnet) {
		return err
	}
	how.Tell("Rebooting " + p.Hello.Name)
	return o.awaitBoot(ctx, p, before, how, func(_ context.Context, s protocol.Status) error {
		if before.State == protocol.StateJoined && s.State != protocol.StateJoined {
			return fmt.Errorf("it is %s at the step %s", s.State, s.Step)
		}
		return nil
	})
}
