//go:build linux

package service

import (
	"cmp"
	"context"
	"maps"
	"net/netip"
	"slices"
	"strings"

	"github.com/prole-image/prole-image/internal/node/k3s"
	"github.com/prole-image/prole-image/internal/node/resolver"
	"github.com/prole-image/prole-image/internal/node/state"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/manifest"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

type Config struct {
	*K3s
	// digest is that of the config as last written.
	digest string
	// second is the node's address of its other IP family, if pods have that too.
	second       netip.Addr
	imagesCopied bool
}

// FollowInit spends the decision to start a cluster once k3s has made its datastore.
// A lone server's move into etcd is such a decision too.
func (c *Config) FollowInit(context.Context) error {
	member, etcd := c.State.Member(), c.Files.Etcd()
	var pending bool
	switch {
	case !c.State.UsesEtcd():
		pending = member.Initialising && !c.Files.HasDatastore()
	case member.Initialising:
		pending = !etcd.Exists() || etcd.Unfinished()
	default:
		pending = member.URL == "" && c.Files.SQLite().Exists() && !etcd.Exists()
	}
	if pending == member.Initialising {
		return nil
	}
	return c.State.Amend(func(m *state.Member) { m.Initialising = pending })
}

// SaveExternalToken gives k3s the token of a cluster that is not ours.
func (c *Config) SaveExternalToken(context.Context) error {
	return c.Files.Tokens().Save(k3s.Tokens{Token: string(c.State.Manifest.External.Token)})
}

// Write takes the settings that all servers share.
func (c *Config) Write(ctx context.Context, shared config.K3sKeys) (err error) {
	if err := c.findSecondAddress(shared); err != nil {
		return err
	}
	if err := c.prepareFiles(ctx); err != nil {
		return err
	}
	settings := c.under(c.State.Manifest, c.Machine.Entry(), shared)
	settings.ResolvConf, err = resolver.ForPods(ctx, c.Host.Root, c.Host.Run)
	if err != nil {
		return err
	}
	c.digest, err = c.Files.Write(settings)
	return err
}

// prepareFiles copies the staged images in. Before a start, it also undoes
// what a power cut or a pulled disk has done to the files that k3s wrote.
func (c *Config) prepareFiles(ctx context.Context) error {
	if err := c.copyImages(ctx); err != nil || c.Unit.Launched() {
		return err
	}
	registered := c.State.Member().Registered
	return c.Loop.Await(ctx, "checking k3s's files", copyTimeout, func(context.Context) error {
		torn, err := c.Files.Aside(c.Host.Now()).Torn()
		if len(torn) > 0 {
			c.Host.Log.Warn("setting aside files that k3s did not finish", "files", strings.Join(torn, " "))
		}
		if err != nil {
			return err
		}
		return c.Files.Kubelet().ProvidePassword(registered)
	})
}

func (c *Config) copyImages(ctx context.Context) error {
	if c.imagesCopied {
		return nil
	}
	err := c.Loop.Await(ctx, "copying the staged images", copyTimeout, func(context.Context) error {
		return c.Files.Unhide()
	})
	c.imagesCopied = err == nil
	return err
}

// findSecondAddress is for pods with an IP family that the node's address is not of. k3s needs the node to have it too.
func (c *Config) findSecondAddress(shared config.K3sKeys) error {
	own, keys := c.Uplink.Address(), c.under(c.State.Manifest, c.Machine.Entry(), shared).Keys
	pods := k3s.Merge(c.State.Manifest.K3s.Server, keys).Pods()
	otherFamily := slices.ContainsFunc(pods, func(p netip.Prefix) bool { return p.Addr().Is4() != own.Is4() })
	if keys["node-ip"].Items != nil || !own.Is4() && len(pods) == 1 || !otherFamily {
		c.second = netip.Addr{}
		return nil
	}
	second, err := c.Host.Network.OtherFamily(c.Uplink.Link())
	c.second = cmp.Or(second, c.second) // one that has gone for a while is kept, rather than restart k3s
	if err == nil && !c.second.IsValid() {
		return reason.AddressUnfit.Errorf("The pods have %v, and %s has only %s.", pods, c.Uplink.Link().Name, own)
	}
	return err
}

func (c *Config) WouldChange(m *manifest.Manifest, entry config.Node, shared config.K3sKeys) (bool, error) {
	digest, err := c.Files.Digest(c.under(m, entry, shared))
	return digest != c.digest, err
}

func (c *Config) under(m *manifest.Manifest, entry config.Node, shared config.K3sKeys) k3s.Config {
	member, link := c.State.Member(), c.Uplink.Link()
	settings := k3s.Config{
		Name: c.Machine.Name(), Role: c.Machine.Role(), Address: link.Addr.Addr(), Second: c.second,
		Interface: link.Name,
		URL:       member.URL, Etcd: c.State.UsesEtcd(), Init: member.Initialising, InPlace: m.InPlace != nil,
		Labels: entry.Labels, Taints: entry.Taints, Registries: m.Registries,
	}
	if member.Recovering != nil {
		settings.URL = "" // k3s refuses a reset with one
	}
	var found config.K3sKeys
	if adopted := m.Adopted(); adopted != nil && adopted.Role == settings.Role {
		found, settings.Adopted = adopted.Keys, true
	}
	settings.Keys = k3s.Merge(found, m.K3s.Agent, entry.K3s.Agent)
	if settings.Role == config.RoleServer {
		settings.Keys = serverKeys(shared, found, k3s.Merge(found, m.K3s.Server, entry.K3s.Server))
	}
	if c.State.Mode() == state.Adopting {
		settings.Etcd = c.Files.Etcd().Exists()
	}
	if c.Uplink.Tailnet.InUse() {
		settings.Tunnel = link.Index
	}
	return settings
}

// serverKeys are a server's settings. What all servers must share is the cluster's,
// whatever this one's image says; to the cluster's SANs it can only add.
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

// ResetNodePassword has the cluster forget a password that this node has lost. k3s would be refused for ever.
func (c *Config) ResetNodePassword(ctx context.Context) error {
	if !c.Files.Kubelet().PasswordLost() {
		return nil
	}
	var refused error
	switch own, self := c.API.Admit(), c.State.Credential(); {
	case own != nil:
		refused = own.ForgetPassword(ctx, self.Holder)
	case self.IsServer():
		return nil // k3s starts a server all the same, which then does this itself
	default:
		server, err := c.Uplink.Peers().FindServer(ctx)
		if err != nil && !c.Unit.Launched() {
			return err
		} else if err != nil {
			return nil //nolint:nilerr // the watch over k3s reports that
		}
		_, refused = protocol.ForgetPassword.Call(ctx, self, server, protocol.None{})
	}
	if refused != nil {
		c.Loop.Try("reset the node password", func() error { return refused })
		return nil //nolint:nilerr // the cluster may never have seen the lost one, so k3s gets its chance
	}
	c.Host.Log.Info("the cluster has forgotten the node password that was lost")
	return c.Files.Kubelet().PasswordForgotten()
}
