//go:build linux

package firstboot

import (
	"context"
	"errors"
	"slices"

	"github.com/prole-image/prole-image/internal/node/admit"
	"github.com/prole-image/prole-image/internal/node/host"
	"github.com/prole-image/prole-image/internal/node/upgrade"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/reason"
	"github.com/prole-image/prole-image/internal/shared/trust"
)

// Short names for the signatures of handlers.
type (
	caller = trust.Holder
	none   = protocol.None
)

// server answers other machines and the operator, from the published view.
func (n *node) server() *protocol.Server {
	s := &protocol.Server{
		Credential: func() *trust.Credential { return n.view.Load().cred },
		Revoked:    func(operator string) bool { return slices.Contains(n.view.Load().trust.RevokedOperators, operator) },
	}

	protocol.SayHello.Handle(s, func(context.Context, caller, none) (protocol.Hello, error) {
		v := n.view.Load()
		hello := v.hello
		hello.Serving, hello.Time = v.serving(), n.Now()
		return hello, nil
	})
	protocol.GetStatus.Handle(s, func(context.Context, caller, none) (protocol.Status, error) {
		return n.view.Load().status, nil
	})
	n.serveAccess(s)
	protocol.ListDisks.Handle(s, with(n.viewDisks, listing(host.Storage.Disks)))
	protocol.ListTargets.Handle(s, with(n.viewDisks, listing(host.Storage.Targets)))
	protocol.ClaimDisk.Handle(s, with(n.viewDisks, func(ctx context.Context, disks host.Storage, c caller, claim protocol.Claim) (none, error) {
		n.Log.Warn("an operator claims a disk", "operator", c.Name, "disk", claim.Disk)
		// A format that has begun is finished, even if the operator hangs up.
		return none{}, disks.Claim(context.WithoutCancel(ctx), claim.Disk, claim.Fingerprint)
	}))

	protocol.Enrol.Handle(s, with(n.viewDesk, func(ctx context.Context, desk *admit.Server, c caller, req protocol.Enrolment) (protocol.Grant, error) {
		grant, err := desk.Enrol(ctx, c, req)
		if err == nil {
			n.Log.Info("admitted", "node", req.Name, "server", grant.Server != nil)
		}
		return grant, err
	}))
	protocol.CheckIn.Handle(s, with(n.viewDesk, func(ctx context.Context, desk *admit.Server, c caller, want protocol.CheckInRequest) (protocol.CheckInResponse, error) {
		standing, err := desk.CheckIn(ctx, c, want)
		standing.Trust = n.trustFor(c)
		return standing, err
	}))
	protocol.ListMembers.Handle(s, with(n.viewDesk, func(ctx context.Context, desk *admit.Server, _ caller, _ none) ([]protocol.Member, error) {
		return desk.Members(ctx)
	}))
	protocol.GetApproval.Handle(s, with(n.viewDesk, func(ctx context.Context, desk *admit.Server, _ caller, a protocol.Applicant) (protocol.Applicant, error) {
		return desk.Applicant(ctx, a.Name)
	}))
	protocol.Approve.Handle(s, with(n.viewDesk, func(ctx context.Context, desk *admit.Server, c caller, a protocol.Applicant) (none, error) {
		n.Log.Info("an operator approves a node", "operator", c.Name, "node", a.Name)
		return none{}, desk.Approve(ctx, a)
	}))
	protocol.Revoke.Handle(s, with(n.viewDesk, func(ctx context.Context, desk *admit.Server, c caller, r protocol.Revocation) (protocol.Revocation, error) {
		n.Log.Warn("an operator revokes images", "operator", c.Name, "generation", r.Generation)
		return desk.Revoke(ctx, r)
	}))
	protocol.PlanRemoval.Handle(s, with(n.viewDesk, func(ctx context.Context, desk *admit.Server, c caller, r protocol.Removal) (protocol.RemovalPlan, error) {
		return desk.PlanRemoval(ctx, c, r)
	}))
	protocol.BeginRemoval.Handle(s, with(n.viewDesk, func(ctx context.Context, desk *admit.Server, c caller, r protocol.Removal) (protocol.RemovalPlan, error) {
		return desk.BeginRemoval(ctx, c, r)
	}))
	protocol.FinishRemoval.Handle(s, with(n.viewDesk, func(ctx context.Context, desk *admit.Server, c caller, r protocol.Removal) (none, error) {
		err := desk.FinishRemoval(ctx, c, r)
		if err == nil {
			n.Log.Warn("removed a node", "node", r.Name, "by", c.Name)
		}
		return none{}, err
	}))
	protocol.StartUpgrade.Handle(s, with(n.viewDesk, func(ctx context.Context, desk *admit.Server, _ caller, u protocol.Upgrade) (protocol.UpgradePlan, error) {
		members, err := desk.Members(ctx)
		if err != nil {
			return protocol.UpgradePlan{}, err
		}
		return upgrade.Start(ctx, desk.Client, members, u)
	}))
	protocol.FetchK3s.Handle(s, n.sendBinary)
	n.serveOrders(s)
	n.serveStopLock(s)
	n.serveApply(s)
	n.serveTrust(s)
	n.serveBackups(s)
	n.servePasswords(s)
	return s
}

// with makes a handler of f, which needs a part of the node that may not be there yet.
func with[Part, Request, Response any](get func() (Part, error), f func(context.Context, Part, trust.Holder, Request) (Response, error),
) func(context.Context, trust.Holder, Request) (Response, error) {
	return func(ctx context.Context, c trust.Holder, req Request) (resp Response, err error) {
		part, err := get()
		if err != nil {
			return resp, err
		}
		return f(ctx, part, c, req)
	}
}

func (n *node) viewDisks() (host.Storage, error) {
	if disks := n.view.Load().disks; disks != nil {
		return disks, nil
	}
	return nil, errors.New("the node has only just started; try again")
}

func (n *node) viewDesk() (*admit.Server, error) {
	if v := n.view.Load(); v.serving() {
		return v.desk, nil
	}
	return nil, &reason.Blocked{Code: reason.ServerStarting}
}

func listing(list func(host.Storage, context.Context) ([]protocol.Disk, error)) func(context.Context, host.Storage, trust.Holder, protocol.None) ([]protocol.Disk, error) {
	return func(ctx context.Context, disks host.Storage, _ trust.Holder, _ protocol.None) ([]protocol.Disk, error) {
		return list(disks, ctx)
	}
}
