package operator

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"regexp"

	"golang.org/x/crypto/ssh"

	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/reason"
	"github.com/prole-image/prole-image/internal/shared/trust"
)

// Login is how to reach a machine's sshd. No part of it means anything to a shell, or can be taken for an option.
type Login struct {
	User string
	// Addr has the address at which the machine has proved itself.
	Addr     netip.AddrPort
	HostKeys []ssh.PublicKey
}

var userName = regexp.MustCompile(`^\w[\w.@-]{0,255}$`)

// CheckUser refuses what is not the name of an account.
func CheckUser(name string) error {
	if !userName.MatchString(name) {
		return fmt.Errorf("%q is not a user name", name)
	}
	return nil
}

// Login asks a machine how to log in to it. A user that is not empty takes the place of the machine's.
func (o *Operator) Login(ctx context.Context, p protocol.Peer, user string) (Login, error) {
	told, err := protocol.GetSSH.CallWithin(ctx, statusTimeout, o.Credential, p, protocol.None{})
	if user == "" {
		user = told.User
	}
	login := Login{User: user, Addr: netip.AddrPortFrom(p.Addr.Addr(), told.Port)}
	for _, line := range told.HostKeys {
		if key, _, _, _, err := ssh.ParseAuthorizedKey([]byte(line)); err == nil {
			login.HostKeys = append(login.HostKeys, key)
		}
	}
	const giveUser = "name an account of that machine with --user"
	switch name := p.Hello.Name; {
	case errors.Is(err, protocol.ErrUnknownCall):
		return login, hint.With(fmt.Errorf("the release on %s does not tell its host key", name),
			"run `prole-image apply` first")
	case err != nil:
		return login, hint.With(fmt.Errorf("ask %s for its host key: %w", name, err), seeStatus)
	case told.Port == 0:
		return login, hint.With(fmt.Errorf("%s has no sshd of OpenSSH", name),
			"add openssh-server to packages in the config, and run `prole-image apply`")
	case len(login.HostKeys) == 0:
		return login, hint.With(fmt.Errorf("%s has no SSH host key yet", name),
			"try again in a minute; if it lasts, read `prole-image logs NODE --unit prole-hostkeys --unit ssh`")
	case user == "":
		return login, hint.With(fmt.Errorf("%s was installed in place, so the config gives it no user", name), giveUser)
	}
	return login, hint.With(CheckUser(user), giveUser)
}

// All are the machines that a command for all of them is about.
type All struct {
	Machines []protocol.Peer
	// Outside are the names of those that answer, but are of another cluster or are kept out of this one.
	Outside []string
	// Unlisted are those that have enrolled, but have no Node. Either their k3s
	// has yet to start, or they have been removed and do not say so.
	Unlisted []string
	// Silent and NoRoster are as in a Report.
	Silent   []protocol.Member
	NoRoster bool
}

// All finds the cluster's members, and the machines that are on their way into it.
func (o *Operator) All(ctx context.Context) (All, error) {
	report, peers, err := o.survey(ctx)
	if err != nil {
		return All{}, err
	}
	if o.Lock.ClusterID == "" && len(protocol.Clusters(peers)) > 1 {
		_, err := o.serverAmong(peers) // it says that it does not choose
		return All{}, err
	}
	return report.all(peers, o.Lock.ClusterID, o.Lock.Generation), nil
}

// all sorts the peers of r's machines, by what the lock has of the cluster and the oldest image that may join it.
func (r Report) all(peers []protocol.Peer, pinned string, generation int) All {
	all := All{Silent: r.Silent, NoRoster: r.NoRoster}
	for i, p := range peers {
		m, enrolled := r.Machines[i], p.Holder.Kind == trust.KindNode
		switch {
		case pinned != "" && p.Hello.ClusterID != "" && p.Hello.ClusterID != pinned,
			!enrolled && p.Holder.Generation < generation,
			m.Node == nil && blockedBy(m.Status, reason.NeedsApproval, reason.Removed):
			all.Outside = append(all.Outside, p.Hello.Name)
		case enrolled && m.Node == nil && !r.NoRoster:
			all.Unlisted = append(all.Unlisted, p.Hello.Name)
		default:
			all.Machines = append(all.Machines, p)
		}
	}
	return all
}
