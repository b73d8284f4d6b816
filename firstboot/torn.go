//go:build linux

package firstboot

import (
	"context"
	"strings"

	"github.com/prole-image/prole-image/internal/node/admit"
	"github.com/prole-image/prole-image/internal/shared/protocol"
)

// repairTornFiles undoes, before k3s is started, what a power cut or a pulled disk has done to the files that it wrote.
func (n *node) repairTornFiles() error {
	if n.read(launchedWith) != "" {
		return nil
	}
	torn, err := n.k3s.Aside(n.Now()).Torn()
	if len(torn) > 0 {
		n.Log.Warn("setting aside files that k3s did not finish", "files", strings.Join(torn, " "))
	}
	if err != nil {
		return err
	}
	return n.k3s.Kubelet().ProvidePassword(n.membership().Registered)
}

// resetNodePassword has the cluster forget a password that this node has lost. k3s would be refused for ever.
func (n *node) resetNodePassword(ctx context.Context) error {
	if !n.k3s.Kubelet().PasswordLost() {
		return nil
	}
	var refused error
	switch desk := n.health.desk; {
	case desk != nil:
		refused = desk.ForgetPassword(ctx, n.cred.Holder)
	case n.isServer():
		return nil // k3s starts a server all the same, which then does this itself
	default:
		server, err := n.findServer(ctx)
		if err != nil && n.read(launchedWith) == "" {
			return err
		} else if err != nil {
			return nil //nolint:nilerr // the watch over k3s reports that
		}
		_, refused = protocol.ForgetPassword.Call(ctx, n.cred, server, none{})
	}
	if refused != nil {
		n.try("reset the node password", func() error { return refused })
		return nil //nolint:nilerr // the cluster may never have seen the lost one, so k3s gets its chance
	}
	n.Log.Info("the cluster has forgotten the node password that was lost")
	return n.k3s.Kubelet().PasswordForgotten()
}

func (n *node) servePasswords(s *protocol.Server) {
	protocol.ForgetPassword.Handle(s, with(n.viewDesk,
		func(ctx context.Context, desk *admit.Server, c caller, _ none) (none, error) {
			n.Log.Warn("a node has lost its password", "node", c.Name)
			return none{}, desk.ForgetPassword(ctx, c)
		}))
}
