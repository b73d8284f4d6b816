//go:build linux

package firstboot

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"net/netip"
	"slices"

	"github.com/prole-image/prole-image/internal/atomicfile"
	"github.com/prole-image/prole-image/internal/config"
	"github.com/prole-image/prole-image/internal/firstboot/k3s"
	"github.com/prole-image/prole-image/internal/firstboot/state"
	"github.com/prole-image/prole-image/internal/manifest"
	"github.com/prole-image/prole-image/internal/paths"
	"github.com/prole-image/prole-image/internal/protocol"
	"github.com/prole-image/prole-image/internal/reason"
	"github.com/prole-image/prole-image/units"
)

const (
	choreImages = "copy the staged images"
	// launchedWith holds the digest of the config that k3s was started with in this boot.
	launchedWith = paths.RunDir + "/k3s-config"
)

// configure puts in place all that k3s is started with.
func (n *node) configure(ctx context.Context) (err error) {
	defer func() {
		if err != nil {
			n.health.disconnect() // or it would go on enrolling others
		}
	}()
	if err := n.followFounding(); err != nil {
		return err
	}
	if err := n.resumeRotation(ctx); err != nil {
		return err
	}
	if err := n.vouch(ctx); err != nil {
		return err
	}
	if err := n.mayStart(n.cred.Role); err != nil && !n.member.Restoring {
		return err
	}
	if err := n.keepAddress(ctx); err != nil {
		return err
	}
	if err := n.provideBinary(ctx, false); err != nil {
		return err
	}
	if err := n.matchVersion(ctx); err != nil {
		return err
	}
	if err := n.writeK3sConfig(); err != nil {
		return err
	}
	return n.finishRestore(ctx)
}

// followFounding spends the decision to found once k3s has made its datastore. A lone server's move into etcd is such a decision too.
func (n *node) followFounding() error {
	founding := n.member.Founding
	switch {
	case !n.usesEtcd():
		founding = founding && !n.k3s.HasDatastore()
	case founding:
		founding = !n.k3s.HasEtcd() || n.k3s.EtcdUnfinished()
	default:
		founding = n.member.URL == "" && n.k3s.HasSQLite() && !n.k3s.HasEtcd()
	}
	if founding == n.member.Founding {
		return nil
	}
	return n.amend(func(m *state.Member) { m.Founding = founding })
}

// findSecondAddress is for pods with an IP family that the node's address is not of. k3s needs the node to have it too.
func (n *node) findSecondAddress() error {
	own, keys := n.link.Addr.Addr(), n.k3sConfig(n.manifest, n.own, n.sharedKeys()).Keys
	pods := k3s.Merge(n.manifest.K3s.Server, keys).Pods()
	if keys["node-ip"].Items != nil || !own.Is4() && len(pods) == 1 || !slices.ContainsFunc(pods, func(p netip.Prefix) bool { return p.Addr().Is4() != own.Is4() }) {
		n.second = netip.Addr{}
		return nil
	}
	// One that has gone for a while is kept, rather than restart k3s.
	second, err := n.link.OtherFamily()
	if n.second = cmp.Or(second, n.second); err == nil && !n.second.IsValid() {
		return reason.AddressUnfit.Errorf("The pods have %v, and %s has only %s.", pods, n.link.Name, own)
	}
	return err
}

func (n *node) writeK3sConfig() (err error) {
	if err := n.findSecondAddress(); err != nil {
		return err
	}
	if err := n.once(choreImages, n.k3s.Unhide); err != nil {
		return err
	}
	n.digest, err = n.k3s.Write(n.k3sConfig(n.manifest, n.own, n.sharedKeys()))
	return err
}

// sharedKeys are those that all servers have. A change that is on trial has its own.
func (n *node) sharedKeys() config.K3sKeys {
	switch {
	case n.adopting():
		return n.manifest.Adopted().Shared
	case n.trial.Open() && n.trial.Settings.Servers > 0:
		return n.trial.Settings.K3s
	}
	return n.membership().Settings.K3s
}

// k3sConfig is what this node would start k3s with, under a manifest.
func (n *node) k3sConfig(m *manifest.Manifest, own config.Node, shared config.K3sKeys) k3s.Config {
	c := k3s.Config{
		Name: n.name, Role: n.role(), Address: n.link.Addr.Addr(), Second: n.second, Interface: n.link.Name,
		URL: n.membership().URL, Etcd: n.usesEtcd(), Founding: n.membership().Founding, InPlace: m.InPlace != nil,
		Labels: own.Labels, Taints: own.Taints, Registries: m.Registries,
	}
	var found config.K3sKeys
	if adopted := m.Adopted(); adopted != nil && adopted.Role == c.Role {
		found, c.Adopted = adopted.Keys, true
	}
	if c.Keys = k3s.Merge(found, m.K3s.Agent, own.K3s.Agent); c.Role == config.RoleServer {
		c.Keys = serverKeys(shared, found, k3s.Merge(found, m.K3s.Server, own.K3s.Server))
	}
	if n.adopting() {
		c.URL, c.Etcd = m.Adopted().URL, n.k3s.HasEtcd()
	} else if m.External != nil {
		c.URL = m.External.URL
	}
	if n.usesTailnet() {
		c.Tunnel = n.link.Index
	}
	return c
}

// serverKeys are a server's settings. What all servers must share is the cluster's, whatever this card says; to the cluster's SANs it can only add.
func serverKeys(shared, found, own config.K3sKeys) config.K3sKeys {
	maps.DeleteFunc(own, func(key string, _ config.K3sValue) bool { return config.IsSharedKey(key) })
	if len(own["tls-san"].Items) > 0 {
		var names []string
		for _, name := range slices.Concat(shared["tls-san"].Items, found["tls-san"].Items, own["tls-san"].Items) {
			if !slices.Contains(names, name) {
				names = append(names, name)
			}
		}
		own["tls-san"] = config.List(names...)
	}
	return k3s.Merge(shared, own)
}

// mayStart keeps k3s from starting where it would silently found a cluster of its own.
func (n *node) mayStart(role config.Role) error {
	switch {
	case n.guest() && n.role() == role && (role == config.RoleAgent || n.k3s.HasDatastore()):
		return nil
	case n.member == nil:
		return errors.New("this machine has not enrolled yet")
	case n.member.Restoring:
		return errors.New("a backup is being restored")
	case !n.member.Leaving.IsZero():
		return errors.New("this machine is leaving its cluster")
	case n.cred.Role != role:
		return errors.New("this machine's role is " + string(n.cred.Role))
	case role == config.RoleAgent:
		return nil
	case n.k3s.Tokens().Token == "":
		return reason.TokenDrift.Errorf("The token file is missing or empty; /var/lib/rancher/k3s/server/token has the token.")
	case n.k3s.LeftEtcd():
		return reason.DatastoreLost.Errorf("It was taken out of etcd, and must hear from another server first.")
	case !n.k3s.HasDatastore() && n.member.URL == "" && !n.member.Founding:
		return &reason.Blocked{Code: reason.DatastoreLost}
	}
	return n.k3s.CheckDrift()
}

// start starts k3s, and restarts it only when its config has changed. A k3s
// that someone stopped by hand, as for a restore, is left stopped.
func (n *node) start(ctx context.Context) error {
	if n.read(launchedWith) == n.digest {
		return nil
	}
	if err := n.launch(ctx); err != nil {
		return err
	}
	_, err := atomicfile.Write(n.path(launchedWith), []byte(n.digest), 0o600)
	return err
}

func (n *node) launch(ctx context.Context) error {
	n.health.disconnect()
	n.health.unwellSince = n.Now()
	unit := k3s.Unit(n.role())
	n.Log.Info("starting " + unit)
	return n.Services.Launch(ctx, unit)
}

// stop stops k3s so that the start step will start it again.
func (n *node) stop(ctx context.Context, units ...string) error {
	if _, err := atomicfile.Write(n.path(launchedWith), nil, 0o600); err != nil {
		return err
	}
	for _, unit := range units {
		if err := n.Services.Stop(ctx, unit); err != nil {
			return err
		}
	}
	return nil
}

// stopServer stops k3s until the start step, and says at once that this server does not serve.
func (n *node) stopServer(ctx context.Context) error {
	n.health.disconnect()
	n.progress = progress{state: protocol.StateStarting, step: "start"}
	n.publish()
	return n.stop(ctx, units.K3sServer)
}
