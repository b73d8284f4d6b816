//go:build linux

package member

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/prole-image/prole-image/internal/lib/atomicfile"
	"github.com/prole-image/prole-image/internal/node/admit"
	"github.com/prole-image/prole-image/internal/node/k3s"
	"github.com/prole-image/prole-image/internal/node/kube"
	"github.com/prole-image/prole-image/internal/node/state"
	"github.com/prole-image/prole-image/internal/shared/backup"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/k3srelease"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/reason"
	"github.com/prole-image/prole-image/internal/shared/revision"
	"github.com/prole-image/prole-image/internal/shared/trust"
)

// Enrolment holds the ways of becoming a member. Each writes the membership
// last, so after a power cut it is all done again, with the same key.
type Enrolment struct{ *Member }

// Enrol carries out a decision, unless the machine is a member already.
func (e *Enrolment) Enrol(ctx context.Context, d Decision) error {
	if !e.State.Enrolled() {
		var err error
		switch d.Kind {
		case Wait:
			err = &reason.Blocked{Code: reason.Electing}
		case Enrol:
			err = e.checkNoDatastore()
			if err == nil {
				err = e.join(ctx, d.Server)
			}
		case Init:
			err = e.initCluster(e.State.Image(), 0)
		}
		if err != nil {
			return err
		}
		e.Loop.Publish()
		_ = e.Uplink.Announce(ctx) // it never fails
	}
	e.State.BootDisk.Note("end the adoption", e.State.EndAdoption())
	e.State.BootDisk.Note("note the cluster", e.Machine.RememberCluster())
	return nil
}

func (e *Enrolment) checkNoDatastore() error {
	if e.Files.HasDatastore() {
		return reason.DataInTheWay.Errorf(
			"/var/lib/rancher/k3s/server holds the datastore of a cluster that this node has no record of.")
	}
	return nil
}

// initCluster starts a cluster with the image's credential, or with the operator's init credential.
func (e *Enrolment) initCluster(by *trust.Credential, revoked int) error {
	if err := e.checkNoDatastore(); err != nil {
		return err
	}
	identity, err := by.NewIdentity()
	if err != nil {
		return err
	}
	record, err := e.serverOf(identity)
	if err != nil {
		return err
	}
	if err := errors.Join(e.Files.Aside(e.Host.Now()).Snapshots(), e.Files.Tokens().Save(k3s.NewTokens())); err != nil {
		return err
	}
	own := e.State.Manifest
	record.Initialising, record.Revoked = true, revoked
	record.Settings = protocol.Settings{Servers: own.Servers, Join: own.Join, K3s: k3s.Shared(own.K3s.Server)}
	if err := e.State.Save(record); err != nil {
		return err
	}
	e.Host.Log.Info("initialised a cluster", "id", identity.ID()[:12], "name", e.Machine.Name())
	return nil
}

// serverOf is the membership of a server that certifies itself.
func (e *Enrolment) serverOf(identity *trust.Identity) (state.Member, error) {
	key, err := e.State.Store.Key()
	if err != nil {
		return state.Member{}, err
	}
	chain, err := identity.SignNode(key.Public(), e.Machine.Name(), config.RoleServer)
	return state.Member{Chain: string(chain), Identity: string(identity.PEM()), Address: e.Uplink.Address()}, err
}

func (e *Enrolment) join(ctx context.Context, server protocol.Peer) error {
	grant, err := e.ask(ctx, server)
	if err != nil {
		return err
	}
	if err := e.accept(grant); err != nil {
		return err
	}
	self := e.State.Credential()
	e.Host.Log.Info("enrolled",
		"name", self.Name, "role", self.Role, "server", server.Holder.Name, "cluster", self.ClusterID[:12])
	return nil
}

// ask gets a grant from a proven server, and checks all of it before any is used.
func (e *Enrolment) ask(ctx context.Context, server protocol.Peer) (g protocol.Grant, err error) {
	key, err := e.State.Store.Key()
	if err != nil {
		return g, err
	}
	self, req := e.State.Credential(), protocol.Enrolment{Name: e.Machine.Name(), Role: e.Machine.Role()}
	if req.Role == config.RoleInit {
		req.Role = config.RoleServer
	}
	req.CSR, err = key.Request(server.Holder.ClusterID)
	if err == nil && e.State.Mode() == state.Adopting {
		req.Proof, err = e.Files.Kubelet().Prove(req.CSR, req.Role == config.RoleServer)
	}
	if err == nil {
		g, err = protocol.Enrol.Call(ctx, self, server, req)
	}
	if err != nil {
		return g, err
	}
	if err := checkGrant(g, self, key, req, server.Holder.ClusterID); err != nil {
		return g, fmt.Errorf("%s gave a bad grant: %w", server.Holder.Name, err)
	}
	return g, e.Clock.Hear(server, g.Time)
}

func checkGrant(g protocol.Grant, self *trust.Credential, key trust.Key, req protocol.Enrolment, cluster string) error {
	cred, err := self.Adopt(key, g.Chain)
	switch {
	case err != nil:
		return err
	case cred.Name != req.Name || cred.ClusterID != cluster:
		return errors.New("it is for another name or cluster")
	case req.Role != config.RoleAuto && cred.Role != req.Role || cred.IsServer() != (g.Server != nil):
		return errors.New("it is for another role")
	case g.CAHash == "" || !strings.HasPrefix(g.Token, k3s.Secure(g.CAHash, "")) ||
		!strings.HasPrefix(g.URL, "https://"):
		return errors.New("its token does not pin a CA, or it names no server")
	}
	return nil
}

func (e *Enrolment) accept(g protocol.Grant) error {
	// An agent that enrols again is the same node still.
	old, tokens := e.State.Member(), k3s.Tokens{Token: g.Token}
	record := state.Member{
		Chain: string(g.Chain), URL: g.URL, CAHash: g.CAHash, K3sVersion: g.K3sVersion, TokenExpires: g.Expires,
		Servers: g.Servers, Applied: old.Applied, Undone: old.Undone, Trust: old.Trust,
	}
	if s := g.Server; s != nil {
		tokens.Agent, record.Address = s.AgentToken, e.Uplink.Address()
		record.Identity, record.Settings, record.Restored = string(s.Identity), s.Settings, s.Restored
	}
	if e.State.Mode() == state.Adopting {
		record.URL, record.Registered = old.URL, true
		return e.State.Save(record) // its k3s goes on with the server and the tokens that it has
	}
	if g.Server != nil {
		if err := e.Files.Aside(e.Host.Now()).Snapshots(); err != nil {
			return err
		}
	}
	if err := e.Files.Tokens().Save(tokens); err != nil {
		return err
	}
	if err := e.State.Store.SaveTime(e.Host.Now()); err != nil {
		return err
	}
	e.Contact.confirmed = e.Host.Monotonic()
	return e.State.Save(record)
}

// MayBeFirstServer refuses what neither InitAgain nor Restore can work with.
func (e *Enrolment) MayBeFirstServer(ctx context.Context) error {
	switch {
	case !e.State.Image().Role.MayServe() || e.Machine.Entry().Role == config.RoleAgent:
		return errors.New("this machine can only be an agent; choose another, or flash it with an auto image")
	case !e.State.Ready():
		return state.ErrNoStorage
	case e.State.Mode() != state.Ours:
		return errors.New("this machine's k3s is in a cluster that is not ours")
	}
	return e.Uplink.CheckAddress(ctx)
}

// InitAgain starts a cluster in place of those that the operator's init credential gives up.
func (e *Enrolment) InitAgain(ctx context.Context, r protocol.InitRequest) error {
	by, err := trust.ParseCredential(r.Credential)
	switch id := e.Machine.ClusterID(); {
	case err != nil:
		return fmt.Errorf("read the init credential: %w", err)
	case by.KeyFingerprint() != e.State.Credential().KeyFingerprint():
		return trust.ErrForeign
	case id != "" && !by.Succeeds(id):
		return fmt.Errorf("this machine is of cluster %.12s, which the init credential does not give up", id)
	case e.API.Admit() != nil:
		return errors.New("this machine is a server of a cluster that works")
	}
	if err := e.MayBeFirstServer(ctx); err != nil {
		return err
	}
	if err := e.Leave(ctx, "the operator starts another"); err != nil {
		return err
	}
	return e.initCluster(by, r.Revoked)
}

// Adopt makes a member of a machine that was in the cluster before us.
// The first server makes the identity, and the others enrol with it.
func (e *Enrolment) Adopt(ctx context.Context) error {
	server, err := e.Uplink.Peers().FindServer(ctx)
	switch {
	case err == nil:
		err = e.join(ctx, server)
	case reason.Is(err, reason.NoServer) && e.Machine.Role() == config.RoleServer:
		err = e.inherit(ctx)
	case reason.Is(err, reason.NoServer):
		return &reason.Blocked{Code: reason.NotAdopted}
	}
	// The next pass is a member's.
	return cmp.Or[error](err, &reason.Blocked{Code: reason.K3sStarting})
}

func (e *Enrolment) inherit(ctx context.Context) error {
	if !e.State.Image().Role.MayInit() || e.Machine.ClusterID() != "" {
		return reason.NotAdopted.Errorf("This bundle's role, or the cluster that it pins, keeps it from being first.")
	}
	client, err := kube.Open(e.Files.AdminKubeconfig(), e.Host.HTTP)
	if err != nil {
		return err
	}
	defer client.Close()
	if first, err := admit.Inherit(ctx, client, e.Machine.Name(), e.State.KeyID()); err != nil || !first {
		return cmp.Or[error](err, &reason.Blocked{Code: reason.NoServer})
	}
	identity, err := e.State.Image().NewIdentity()
	if err != nil {
		return err
	}
	record, err := e.serverOf(identity)
	if err != nil {
		return err
	}
	own := e.State.Manifest
	record.URL, record.Registered = own.Adopted().URL, true
	record.Settings = protocol.Settings{Servers: 1, Join: own.Join, K3s: own.Adopted().Shared, Adopted: true}
	if e.Files.Etcd().Exists() {
		record.Settings.Servers = own.Servers
	}
	e.Host.Log.Info("adopted the cluster", "id", identity.ID()[:12], "name", e.Machine.Name())
	return e.State.Save(record)
}

// Restore makes this machine the only server of a backup's cluster. All that can be refused is, before anything is
// set aside. dir holds the backup, unpacked. MayBeFirstServer must have passed.
func (e *Enrolment) Restore(ctx context.Context, r protocol.Restoring, h backup.Header, dir string,
	identity *trust.Identity,
) error {
	record, err := e.serverOf(identity)
	if err != nil {
		return err
	}
	if identity.Credential().KeyFingerprint() != e.State.Credential().KeyFingerprint() {
		return trust.ErrForeign
	}
	if _, err := r.Restored.Signer(identity.Credential(), identity.ID()); err != nil {
		return err
	}
	record.Settings, record.Revoked, record.Restored, record.Restoring = h.Settings, r.Revoked, &r.Restored, true
	record.Trust = protocol.Trust{
		RevokedOperators: state.Revoked(h.Trust.RevokedOperators, r.RevokedOperators),
		Handover:         cmp.Or(r.Handover, h.Trust.Handover), Rotations: h.Trust.Rotations,
	}
	// An older k3s must not open the datastore, so the node fetches the backup's first.
	own, _ := e.Files.Binary().Version(ctx) // an image may have none
	have, _ := k3srelease.ParseVersion(own)
	if want, err := k3srelease.ParseVersion(h.K3sVersion); err == nil && have.Compare(want) < 0 {
		record.K3sVersion = h.K3sVersion
	}

	staged, store := e.Files.Scratch(state.RestoreDir), e.State.Store.Revisions()
	takeRevisions := func(context.Context) error { return putAll(store, filepath.Join(dir, backup.Revisions)) }
	for _, step := range []func() error{
		func() error { return e.Loop.Await(ctx, "a restore", time.Hour, takeRevisions) },
		func() error { return e.Leave(ctx, "the operator restores a backup here") },
		func() error {
			aside := e.Files.Aside(e.Host.Now())
			return errors.Join(aside.Cluster(), aside.Snapshots(), os.RemoveAll(staged))
		},
		func() error { return atomicfile.Rename(filepath.Join(dir, backup.Datastore), staged) },
		func() error { return e.Files.Tokens().Save(k3s.Tokens{Token: h.Trust.Token, Agent: h.AgentToken}) },
		func() error { return e.Files.Tokens().Replace(h.Trust.Token) },
		func() error { return e.Clock.AtLeast(h.Time) },
		func() error { return e.State.Save(record) },
	} {
		if err := step(); err != nil {
			return err
		}
	}
	e.Loop.BackTo("restore")
	return nil
}

func putAll(store revision.Store, dir string) error {
	files, _ := os.ReadDir(dir) // absent where `apply` was never run
	for _, f := range files {
		data, err := os.Open(filepath.Join(dir, f.Name()))
		if err != nil {
			return err
		}
		_ = store.Put(revision.Digest(f.Name()), data) // one that was half written is not needed
		_ = data.Close()
	}
	return nil
}
