//go:build linux

// Package api answers other machines and the operator. It cannot reach the state of the
// node's loop: it reads the latest Snapshot, and asks for all else through Node.
package api

import (
	"context"
	"io"
	"net/netip"
	"os"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/prole-image/prole-image/internal/node/admit"
	"github.com/prole-image/prole-image/internal/node/host"
	"github.com/prole-image/prole-image/internal/node/k3s"
	"github.com/prole-image/prole-image/internal/node/kube"
	"github.com/prole-image/prole-image/internal/shared/backup"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/reason"
	"github.com/prole-image/prole-image/internal/shared/revision"
	"github.com/prole-image/prole-image/internal/shared/trust"
)

// probeLasts is how long a server is said to serve after its API has last answered.
const probeLasts = time.Minute

// Snapshot is the node as other goroutines see it. It never changes once published.
type Snapshot struct {
	Status     protocol.Status
	Hello      protocol.Hello
	Credential *trust.Credential
	Trust      protocol.Trust
	// User is the manifest's.
	User string
	// ServerKeys may be told the server token.
	ServerKeys []string
	// Disks is nil until the machine knows which it is.
	Disks host.Storage
	// Admit is nil unless the latest pass has reached the API. Probed is when that was.
	Admit  *admit.Server
	Probed time.Time
	VIP    netip.Addr
	// Servers and Recovering are as in protocol.EtcdState.
	Servers    []string
	Recovering bool
	// Findings are those of the loop's owners, for `health` and the Node's conditions.
	Findings []protocol.Finding
	// Versions are the node's, and Wanted the cluster's as a server last told them.
	Versions, Wanted protocol.Versions
	// BackedUpByHand is the manifest's.
	BackedUpByHand bool
	// DataDir is on the data disk, and empty while that is not ready. Mounts are the further required ones.
	DataDir string
	Mounts  []config.Mount
	// Node is the machine's own, as the latest pass has read it with Client. It is nil unless that has.
	Node   *corev1.Node
	Client *kube.Client
}

// Serving is derived at each request, so that it ends even if the steps are held up.
func (s *Snapshot) Serving() bool { return s.Admit != nil && time.Since(s.Probed) < probeLasts }

// Node has a method for each request. Those that change its state wait until they have run between two passes.
type Node interface {
	Snapshot() *Snapshot
	Health(ctx context.Context) protocol.Health
	System() protocol.System
	Identify() protocol.Identified

	Drain(ctx context.Context) error
	Reboot(ctx context.Context) error
	PowerOff(ctx context.Context) (protocol.ShutdownProgress, error)
	LeadShutdown(ctx context.Context, by string, r protocol.ClusterShutdown, say func(string)) error
	FollowShutdown(stage protocol.ShutdownStage) protocol.ShutdownProgress
	StopK3s(ctx context.Context) error
	Leave(ctx context.Context, why string) error
	InitCluster(ctx context.Context, r protocol.InitRequest) error
	Install(ctx context.Context, claim protocol.Claim) error
	UpdateOS(ctx context.Context, u protocol.Update, operator string) (protocol.UpdateResult, error)
	MoveData(ctx context.Context, claim protocol.Claim) (protocol.Moved, error)

	Preview(ctx context.Context, digest revision.Digest) (protocol.Preview, error)
	Try(ctx context.Context, a protocol.Applying, operator string) error
	Confirm(ctx context.Context, number int) error

	RevokeOperator(ctx context.Context, name string) error
	ReplaceKey(ctx context.Context, h *trust.Handover) error
	RotateToken(ctx context.Context) error
	Refresh(ctx context.Context, byOperator bool) error

	SaveDatastore(ctx context.Context, dir string) (backup.Header, error)
	MayRestore(ctx context.Context) error
	Restore(ctx context.Context, r protocol.Restoring, h backup.Header, dir string, identity *trust.Identity) error
	Recover(ctx context.Context, r protocol.Recovery) error
}

type (
	caller = trust.Holder
	none   = protocol.None
	server = *admit.Server
)

type handlers struct {
	*protocol.Server
	node      Node
	host      host.Host
	files     k3s.Install
	revisions revision.Store
}

func NewServer(node Node, h host.Host, files k3s.Install, revisions revision.Store) *protocol.Server {
	s := handlers{node: node, host: h, files: files, revisions: revisions, Server: &protocol.Server{
		Credential: func() *trust.Credential { return node.Snapshot().Credential },
		Revoked:    func(name string) bool { return slices.Contains(node.Snapshot().Trust.RevokedOperators, name) },
	}}
	s.serveMachine()
	s.serveDisks()
	s.serveMembers()
	s.serveApply()
	s.serveUpdates()
	s.serveTrust()
	s.serveBackups()
	s.serveRecovery()
	s.serveShutdown()
	return s.Server
}

func (s handlers) serving() (*admit.Server, error) {
	if now := s.node.Snapshot(); now.Serving() {
		return now.Admit, nil
	}
	return nil, &reason.Blocked{Code: reason.ServerStarting}
}

// onServer handles a call that only a server whose API works can answer.
func onServer[Request, Response any](s handlers, e protocol.Endpoint[Request, Response],
	f func(*admit.Server, context.Context, caller, Request) (Response, error),
) {
	e.Handle(s.Server, func(ctx context.Context, by caller, request Request) (response Response, _ error) {
		a, err := s.serving()
		if err != nil {
			return response, err
		}
		return f(a, ctx, by, request)
	})
}

// do handles a call that has no answer but its error.
func do[Request any](s handlers, e protocol.Endpoint[Request, none], f func(context.Context, caller, Request) error) {
	e.Handle(s.Server, func(ctx context.Context, by caller, request Request) (none, error) {
		return none{}, f(ctx, by, request)
	})
}

// doOnServer is both of those.
func doOnServer[Request any](s handlers, e protocol.Endpoint[Request, none],
	f func(*admit.Server, context.Context, caller, Request) error,
) {
	onServer(s, e, func(a server, ctx context.Context, by caller, request Request) (none, error) {
		return none{}, f(a, ctx, by, request)
	})
}

func sendFile(w io.Writer, path string) error {
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	defer file.Close()
	_, err = io.Copy(w, file)
	return err
}
