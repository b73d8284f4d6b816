//go:build linux

package api

import (
	"context"
	"fmt"
	"io"

	"github.com/prole-image/prole-image/internal/node/admit"
	"github.com/prole-image/prole-image/internal/node/upgrade"
	"github.com/prole-image/prole-image/internal/shared/protocol"
)

// serveMembers answers, on a server, the calls about who is in the cluster and who may stop.
func (s handlers) serveMembers() {
	log := s.host.Log
	onServer(s, protocol.Enrol,
		func(a server, ctx context.Context, by caller, r protocol.Enrolment) (protocol.Grant, error) {
			grant, err := a.Enrol(ctx, by, r)
			if err == nil {
				log.Info("admitted", "node", r.Name, "server", grant.Server != nil)
			}
			return grant, err
		})
	onServer(s, protocol.CheckIn,
		func(a server, ctx context.Context, by caller, r protocol.CheckInRequest) (protocol.CheckInResponse, error) {
			answer, err := a.CheckIn(ctx, by, r)
			answer.Trust = s.trustFor(by)
			return answer, err
		})
	onServer(s, protocol.ListMembers,
		func(a server, ctx context.Context, _ caller, _ none) ([]protocol.Member, error) {
			return a.Members(ctx)
		})
	onServer(s, protocol.GetApproval,
		func(a server, ctx context.Context, _ caller, who protocol.Applicant) (protocol.Applicant, error) {
			return a.Applicant(ctx, who.Name)
		})
	doOnServer(s, protocol.Approve, func(a server, ctx context.Context, by caller, who protocol.Applicant) error {
		log.Info("an operator approves a node", "operator", by.Name, "node", who.Name)
		return a.Approve(ctx, who)
	})
	doOnServer(s, protocol.ForgetPassword, func(a server, ctx context.Context, by caller, _ none) error {
		log.Warn("a node has lost its password", "node", by.Name)
		return a.ForgetPassword(ctx, by)
	})

	onServer(s, protocol.LockStop, (*admit.Server).LockStop)
	doOnServer(s, protocol.UnlockStop, (*admit.Server).UnlockStop)
	onServer(s, protocol.PlanRemoval, (*admit.Server).PlanRemoval)
	onServer(s, protocol.BeginRemoval, (*admit.Server).BeginRemoval)
	doOnServer(s, protocol.FinishRemoval, func(a server, ctx context.Context, by caller, r protocol.Removal) error {
		err := a.FinishRemoval(ctx, by, r)
		if err == nil {
			log.Warn("removed a node", "node", r.Name, "by", by.Name)
		}
		return err
	})

	onServer(s, protocol.StartUpgrade,
		func(a server, ctx context.Context, _ caller, u protocol.Upgrade) (protocol.UpgradePlan, error) {
			members, err := a.Members(ctx)
			if err != nil {
				return protocol.UpgradePlan{}, err
			}
			return upgrade.Start(ctx, a.Client, members, u)
		})
	// The data disk's copy is sent, which an upgrade never leaves half written.
	protocol.FetchK3s.Handle(s.Server, func(_ context.Context, by caller, want protocol.Binary, w io.Writer) error {
		now := s.node.Snapshot()
		have := protocol.Binary{Version: now.Status.K3sVersion, Arch: now.Status.Arch}
		if have != want || by.ClusterID != now.Credential.ClusterID {
			return fmt.Errorf("it has %s for %s", have.Version, have.Arch)
		}
		return sendFile(w, s.files.Binary().KeptPath())
	})
}
