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
	"github.com/prole-image/prole-image/internal/node/kube"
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
	// All is for a shutdown of the cluster, which Server leads. The first server to return ends it.
	All bool `json:"all,omitempty"`
}

// admits reports why the lock cannot go to wanted. Its holder may renew it, and an operator may take over
// one that the server has taken by itself.
func (l stopLock) admits(wanted stopLock, voters []election.Voter) error {
	// A lock from a clock that was far ahead has expired too.
	age := wanted.Taken.Sub(l.Taken)
	votes := slices.ContainsFunc(voters, func(v election.Voter) bool { return v.Name == l.Server })
	if l.All && age.Abs() < l.For {
		return hint.With(fmt.Errorf("%s has shut the cluster down, or is doing so", l.By), "wait until it is back")
	}
	if age.Abs() >= l.For || !votes || l.Server == wanted.Server && (l.By == wanted.By || l.By == l.Server) {
		return nil
	}
	return hint.With(fmt.Errorf("one server stops at a time, and %s has the lock for %s by %s", l.Server, l.Why, l.By),
		"wait until %s is back, or %v for the lock to expire", l.Server, (l.For - age).Round(time.Second))
}

// LockStop gives the lock if etcd can do without the server, and no other has it.
func (s *Server) LockStop(ctx context.Context, caller trust.Holder, stop protocol.Stop) (protocol.StopAnswer, error) {
	if err := mayAskToStop(ctx, s, caller, stop); err != nil {
		return protocol.StopAnswer{}, err
	}
	return s.lock(ctx, caller, stop, election.MayStop)
}

// MayStopOne is the rule for a working server that has no Server to ask. It is the same for each that is up.
func MayStopOne(ctx context.Context, etcd Etcd, listed []k3s.EtcdMember) error {
	const self = "this server"
	var members []etcdMember
	for _, m := range listed {
		members = append(members, etcdMember{m, m.Name})
	}
	voters := askVoters(ctx, etcd, members)
	if i := slices.IndexFunc(voters, func(v election.Voter) bool { return v.Up }); i >= 0 {
		voters[i].Name = self
	}
	return election.MayStop(voters, self)
}

// lockRemoval takes the lock for a server that votes. It ends when that is out of etcd.
// One that is down needs none: its removal can only help the quorum.
func (s *Server) lockRemoval(ctx context.Context, caller trust.Holder, r protocol.Removal) error {
	if up, err := s.quorum().votes(ctx, r.Name); err != nil || !up {
		return err
	}
	if _, err := s.PlanRemoval(ctx, caller, r); err != nil {
		return err
	}
	stop := protocol.Stop{Server: r.Name, Why: "its removal", For: removalFor}
	answer, err := s.lock(ctx, caller, stop, election.MayRemove)
	if err != nil {
		return err
	}
	return inOneLine(answer)
}

// lockIsFree lets a removal be refused before its drain.
func lockIsFree(ctx context.Context, client *kube.Client, wanted stopLock, voters []election.Voter) error {
	r, err := kube.Load[stopLock](ctx, client, stopLockName)
	if err != nil || !slices.Contains(voters, election.Voter{Name: wanted.Server, Up: true}) {
		return err
	}
	return inOneLine(protocol.NewStopAnswer(r.Value.admits(wanted, voters)))
}

// inOneLine is for a call that has no field for the next step.
func inOneLine(answer protocol.StopAnswer) error {
	if answer.Granted {
		return nil
	}
	return errors.New(strings.TrimSuffix(answer.Refusal+"; "+answer.Next, "; "))
}

// lock asks etcd only after it has read the lock, so a server that has had it meanwhile makes the swap fail.
func (s *Server) lock(ctx context.Context, caller trust.Holder, stop protocol.Stop,
	rule func([]election.Voter, string) error,
) (answer protocol.StopAnswer, err error) {
	_, err = kube.Update(ctx, s.Client, stopLockName, func(l *stopLock) error {
		members, err := s.quorum().members(ctx)
		if err != nil {
			return err
		}
		wanted := stopLock{Server: stop.Server, By: caller.Name, Why: stop.Why, Taken: s.now(), For: stop.For}
		var unsafe, held error
		if !stop.Force {
			voters := askVoters(ctx, s.Etcd, members)
			unsafe, held = rule(voters, stop.Server), l.admits(wanted, voters)
		}
		answer = protocol.NewStopAnswer(cmp.Or(unsafe, held))
		answer.Passing = held != nil && (l.By == l.Server || l.All)
		if !answer.Granted || stop.DryRun || len(members) == 0 {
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

// LockAll takes the lock for a shutdown of the cluster, which asks nothing of the quorum. The answer is a refusal
// if a server has it for a stop of its own. With Force it is taken all the same.
func LockAll(ctx context.Context, s *Server, by string, stop protocol.Stop) (answer protocol.StopAnswer, err error) {
	_, err = kube.Update(ctx, s.Client, stopLockName, func(l *stopLock) error {
		answer = protocol.StopAnswer{Granted: true}
		if l.Server != "" && !l.All {
			answer = protocol.NewStopAnswer(l.admits(stopLock{Taken: s.now()}, []election.Voter{{Name: l.Server}}))
		}
		if !answer.Granted && !stop.Force {
			return errUnchanged
		}
		*l = stopLock{Server: stop.Server, By: by, Why: stop.Why, Taken: s.now(), For: stop.For, All: true}
		return nil
	})
	if errors.Is(err, errUnchanged) {
		return answer, nil
	}
	return answer, err
}

// errUnchanged ends an update without a write.
var errUnchanged = errors.New("nothing to store")

// UnlockStop ends the lock of a server that is back, or was never stopped.
func (s *Server) UnlockStop(ctx context.Context, caller trust.Holder, stop protocol.Stop) error {
	if err := mayAskToStop(ctx, s, caller, stop); err != nil {
		return err
	}
	return kube.Retry(func() error {
		r, err := kube.Load[stopLock](ctx, s.Client, stopLockName)
		if err != nil {
			return err
		}
		if ends := r.Value.All && caller.IsServer() || !r.Value.All && r.Value.Server == stop.Server; !ends {
			return nil
		}
		r.Value = stopLock{}
		return r.Swap(ctx)
	})
}

func mayAskToStop(ctx context.Context, s *Server, caller trust.Holder, stop protocol.Stop) error {
	switch {
	case caller.Kind == trust.KindOperator:
		return checkName(stop.Server)
	case !caller.IsServer() || caller.Name != stop.Server || stop.Force:
		return errors.New("a member may ask only for its own stop, as a server, and without force")
	}
	return s.IsMember(ctx, caller)
}
