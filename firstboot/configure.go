//go:build linux

package firstboot

import (
	"cmp"
	"context"
	"maps"
	"net/netip"
	"slices"

	"github.com/prole-image/prole-image/internal/node/k3s"
	"github.com/prole-image/prole-image/internal/node/resolver"
	"github.com/prole-image/prole-image/internal/node/state"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/manifest"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

const choreImages = "copy the staged images"

// configure puts in place all that k3s is started with.
func (n *node) configure(ctx context.Context) error {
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
	if err := n.writeK3sConfig(ctx); err != nil {
		return err
	}
	if err := n.resetNodePassword(ctx); err != nil {
		return err
	}
	n.dropLeftoverCopies()
	return n.finishRestore(ctx)
}

// followFounding spends the decision to found once k3s has made its datastore. A lone server's move into etcd is such a decision too.
func (n *node) followFounding() error {
	founding := n.member.Founding
	switch {
	case !n.usesEtcd():
		founding = founding && !n.k3s.HasDatastore()
	case founding:
		founding = !n.k3s.Etcd().Exists() || n.k3s.Etcd().Unfinished()
	default:
		founding = n.member.URL == "" && n.k3s.SQLite().Exists() && !n.k3s.Etcd().Exists()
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
	second, err := n.Network.OtherFamily(n.link)
	if n.second = cmp.Or(second, n.second); err == nil && !n.second.IsValid() {
		return reason.AddressUnfit.Errorf("The pods have %v, and %s has only %s.", pods, n.link.Name, own)
	}
	return err
}

func (n *node) writeK3sConfig(ctx context.Context) (err error) {
	if err := n.findSecondAddress(); err != nil {
		return err
	}
	if err := n.once(choreImages, n.k3s.Unhide); err != nil {
		return err
	}
	if err := n.repairTornFiles(); err != nil {
		return err
	}
	c := n.k3sConfig(n.manifest, n.own, n.sharedKeys())
	if c.ResolvConf, err = resolver.ForPods(ctx, n.Root, n.Run); err != nil {
		return err
	}
	n.digest, err = n.k3s.Write(c)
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
		URL: n.membership().URL, Etcd: n.usesEtcd(), Init: n.membership().Founding, InPlace: m.InPlace != nil,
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
		c.URL, c.Etcd = m.Adopted().URL, n.k3s.Etcd().Exists()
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
