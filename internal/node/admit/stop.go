package admit

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/node/k3s"
	"github.com/prole-image/prole-image/internal/shared/election"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/trust"
)

// stopLockName is a ConfigMap of its own, since an older server would drop a new field of the cluster's.
const stopLockName = "prole-stop-lock"

// stopLock names the one server that may be stopped. etcd alone cannot tell: a server that drains is still up.
type stopLock struct {
	Server string        `json:"server,omitempty"`
	By     string        `json:"by,omitempty"`
	Why    string        `json:"why,omitempty"`
	Taken  time.Time     `json:"taken,omitzero"`
	For    time.Duration `json:"for,omitempty"`
}

// admits reports why the lock cannot go to wanted. Its holder may renew it, and an operator may take over
// one that the server has taken by itself.
func (l stopLock) admits(wanted stopLock, voters []election.Voter) error {
	// A lock from a clock that was far ahead has expired too.
	age := wanted.Taken.Sub(l.Taken)
	votes := slices.ContainsFunc(voters, func(v election.Voter) bool { return v.Name == l.Server })
	if age.Abs() >= l.For || !votes || l.Server == wanted.Server && (l.By == wanted.By || l.By == l.Server) {
		return nil
	}
	return hint.With(fmt.Errorf("one server stops at a time, and %s has the lock for %s by %s", l.Server, l.Why, l.By),
		"wait until %s is back, or %v for the lock to expire", l.Server, (l.For - age).Round(time.Second))
}

// LockStop gives the lock if etcd can do without the server, and no other has it.
func (d *Server) LockStop(ctx context.Context, caller trust.Holder, s protocol.Stop) (protocol.StopAnswer, error) {
	if err := d.mayAskToStop(ctx, caller, s); err != nil {
		return protocol.StopAnswer{}, err
	}
	return d.lock(ctx, caller, s, election.MayStop)
}

// MayStopOne is the rule for a working server that has no desk to ask. It is the same for each that is up.
func MayStopOne(ctx context.Context, etcd Etcd, listed []k3s.EtcdMember) error {
	const self = "this server"
	var members []etcdMember
	for _, m := range listed {
		members = append(members, etcdMember{m, m.Name})
	}
	voters := (&Server{Etcd: etcd}).voters(ctx, members)
	if i := slices.IndexFunc(voters, func(v election.Voter) bool { return v.Up }); i >= 0 {
		voters[i].Name = self
	}
	return election.MayStop(voters, self)
}

// lockRemoval takes the lock for a server that votes. It ends when that is out of etcd.
// One that is down needs none: its removal can only help the quorum.
func (d *Server) lockRemoval(ctx context.Context, caller trust.Holder, r protocol.Removal) error {
	if up, err := d.votes(ctx, r.Name); err != nil || !up {
		return err
	}
	if _, err := d.PlanRemoval(ctx, caller, r); err != nil {
		return err
	}
	stop := protocol.Stop{Server: r.Name, Why: "its removal", For: removalFor}
	answer, err := d.lock(ctx, caller, stop, election.MayRemove)
	if err != nil {
		return err
	}
	return inOneLine(answer)
}

// lockIsFree lets a removal be refused before its drain.
func (d *Server) lockIsFree(ctx context.Context, caller trust.Holder, name string, voters []election.Voter) error {
	r, err := load[stopLock](ctx, d.Client, stopLockName)
	if err != nil || !slices.Contains(voters, election.Voter{Name: name, Up: true}) {
		return err
	}
	refusal := r.Value.admits(stopLock{Server: name, By: caller.Name, Taken: d.now()}, voters)
	return inOneLine(protocol.NewStopAnswer(refusal))
}

// inOneLine is for a call that has no field for the next step.
func inOneLine(answer protocol.StopAnswer) error {
	if answer.Granted {
		return nil
	}
	return errors.New(strings.TrimSuffix(answer.Refusal+"; "+answer.Next, "; "))
}

// votes reports whether etcd has a working voter of this name.
func (d *Server) votes(ctx context.Context, name string) (bool, error) {
	members, err := d.etcdMembers(ctx)
	members = slices.DeleteFunc(members, func(m etcdMember) bool { return m.node != name })
	return slices.Contains(d.voters(ctx, members), election.Voter{Name: name, Up: true}), err
}

// lock asks etcd only after it has read the lock, so a server that has had it meanwhile makes the swap fail.
func (d *Server) lock(ctx context.Context, caller trust.Holder, s protocol.Stop,
	rule func([]election.Voter, string) error,
) (answer protocol.StopAnswer, err error) {
	_, err = update(ctx, d.Client, stopLockName, func(l *stopLock) error {
		members, err := d.etcdMembers(ctx)
		if err != nil {
			return err
		}
		wanted := stopLock{Server: s.Server, By: caller.Name, Why: s.Why, Taken: d.now(), For: s.For}
		var unsafe, held error
		if !s.Force {
			voters := d.voters(ctx, members)
			unsafe, held = rule(voters, s.Server), l.admits(wanted, voters)
		}
		answer = protocol.NewStopAnswer(cmp.Or(unsafe, held))
		answer.Passing = held != nil && l.By == l.Server
		if !answer.Granted || s.DryRun || len(members) == 0 {
			return errUnchanged
		}
		*l = wanted
		return nil
	})
	if err != nil && !errors.Is(err, errUnchanged) {
		return protocol.StopAnswer{}, err
	}
	return answer, nil
}

// errUnchanged ends an update without a write.
var errUnchanged = errors.New("nothing to store")

// UnlockStop ends the lock of a server that is back, or was never stopped.
func (d *Server) UnlockStop(ctx context.Context, caller trust.Holder, s protocol.Stop) error {
	if err := d.mayAskToStop(ctx, caller, s); err != nil {
		return err
	}
	return retry(ctx, func() error {
		r, err := load[stopLock](ctx, d.Client, stopLockName)
		if err != nil || r.Value.Server != s.Server {
			return err
		}
		r.Value = stopLock{}
		return r.swap(ctx, d.Client)
	})
}

func (d *Server) mayAskToStop(ctx context.Context, caller trust.Holder, s protocol.Stop) error {
	switch {
	case caller.Kind == trust.KindOperator:
		return checkName(s.Server)
	case !caller.IsServer() || caller.Name != s.Server || s.Force:
		return errors.New("a member may ask only for its own stop, as a server, and without force")
	}
	return d.IsMember(ctx, caller)
}
