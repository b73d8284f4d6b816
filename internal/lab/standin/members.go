//go:build linux

package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"
)

// A member is an etcd member as the JSON gateway shows it. It has no name until
// it has started.
type member struct {
	ID         string   `json:"ID,omitempty"`
	Name       string   `json:"name,omitempty"`
	PeerURLs   []string `json:"peerURLs,omitempty"`
	ClientURLs []string `json:"clientURLs,omitempty"`
	IsLearner  bool     `json:"isLearner,omitempty"`
}

type memberList struct {
	Members []member `json:"members"`
}

func (s *server) etcdAt(url string) *client {
	return newClient(url, trusting(s.etcdCA.bundle, s.etcdClient), supervisorTimeout)
}

func (s *server) members(ctx context.Context) ([]member, error) {
	var list memberList
	err := s.etcd.post(ctx, "/v3/cluster/member/list", struct{}{}, &list)
	return list.Members, err
}

// joinEtcd adds this server as a learner, and returns etcd's initial cluster.
func (s *server) joinEtcd(ctx context.Context) (string, error) {
	peer, self := s.peer(s.serverCA.bundle, "server", s.password), s.memberURL(2380)
	var list memberList
	var fatal error
	err := retry(ctx, time.Second, "info", "Waiting for other members to finish joining etcd cluster: ", func() error {
		list = memberList{}
		if err := peer.get(ctx, "/db/info", &list); err != nil {
			return err
		}
		var voters []string
		for _, m := range list.Members {
			if m.Name == s.memberName || m.Name == "" && slices.Contains(m.PeerURLs, self) {
				return nil // added by an earlier start
			}
			if cut := strings.LastIndex(m.Name, "-"); cut >= 0 && m.Name[:cut] == s.name {
				fatal = errors.Join(errors.New("duplicate node name found, please use a unique name for this node"),
					os.Remove(s.data(etcdDir, "name")))
				return nil
			}
			if !m.IsLearner {
				voters = append(voters, m.ClientURLs...)
			}
		}
		err := errors.New("no voting member has started")
		for _, url := range voters {
			voter := s.etcdAt(url)
			var added memberList
			err = voter.post(ctx, "/v3/cluster/member/add", member{PeerURLs: []string{self}, IsLearner: true}, &added)
			voter.close()
			if _, refused := errors.AsType[*refusal](err); err != nil && !refused {
				continue
			}
			for _, passing := range []string{
				"etcdserver: too many learner members in cluster", "etcdserver: unhealthy cluster",
			} {
				if err != nil && strings.Contains(err.Error(), passing) {
					return errors.New(passing)
				}
			}
			list, fatal = added, err
			return nil
		}
		return err
	})
	var cluster []string
	for _, m := range list.Members {
		for _, url := range m.PeerURLs {
			if url == self {
				m.Name = s.memberName
			}
			cluster = append(cluster, m.Name+"="+url)
		}
	}
	return strings.Join(cluster, ","), errors.Join(err, fatal)
}

// checkMembership fails when the cluster knows this member by another address.
func (s *server) checkMembership(ctx context.Context) error {
	var members []member
	if err := retry(ctx, time.Second, "info", "Failed to test data store connection: ", func() (err error) {
		members, err = s.members(ctx)
		return err
	}); err != nil {
		return err
	}
	self := s.memberURL(2380)
	if s.store == migratedEtcd || s.cfg.on("cluster-reset") && len(members) == 1 {
		return s.etcd.post(ctx, "/v3/cluster/member/update", member{ID: members[0].ID, PeerURLs: []string{self}}, nil)
	}
	var found []string
	for _, m := range members {
		if m.Name == s.memberName && slices.Contains(m.PeerURLs, self) {
			return nil
		}
		found = append(found, m.Name+"="+strings.Join(m.PeerURLs, ","))
	}
	return fmt.Errorf("this server is a not a member of the etcd cluster. Found %v, expect: %s=%s",
		found, s.memberName, self)
}

// leads reports whether this member is etcd's leader.
func (s *server) leads(ctx context.Context) (bool, error) {
	var status struct {
		Header struct {
			MemberID string `json:"member_id"`
		}
		Leader string
	}
	err := s.etcd.post(ctx, "/v3/maintenance/status", struct{}{}, &status)
	return err == nil && status.Leader == status.Header.MemberID, err
}

// promoteLearners promotes those that have caught up, and drops one that has
// not within five minutes of the time in since.
func (s *server) promoteLearners(ctx context.Context, since map[string]time.Time) error {
	members, err := s.members(ctx)
	for _, m := range members {
		if !m.IsLearner {
			continue
		}
		if since[m.ID].IsZero() {
			since[m.ID] = time.Now()
		}
		if s.etcd.post(ctx, "/v3/cluster/member/promote", member{ID: m.ID}, nil) == nil {
			logf("info", "Promoted learner %s", m.Name)
		} else if time.Since(since[m.ID]) > 5*time.Minute {
			logf("warning", "Removing stalled learner %s", m.Name)
			err = errors.Join(err, s.etcd.post(ctx, "/v3/cluster/member/remove", member{ID: m.ID}, nil))
		}
	}
	return err
}

// removeMember removes the member that has both this name and this address, if any.
func (s *server) removeMember(ctx context.Context, name, address string) error {
	members, err := s.members(ctx)
	for _, m := range members {
		for _, url := range m.PeerURLs {
			host := strings.Trim(strings.TrimSuffix(strings.TrimPrefix(url, "https://"), ":2380"), "[]")
			if m.Name == name && host == address {
				logf("info", "Removing name=%s id=%s address=%s from etcd", name, m.ID, address)
				return s.etcd.post(ctx, "/v3/cluster/member/remove", member{ID: m.ID}, nil)
			}
		}
	}
	return err
}

// voterCondition describes the named member, for its Node.
func (s *server) voterCondition(ctx context.Context, members []member, name string) condition {
	const kind = "EtcdIsVoter"
	i := slices.IndexFunc(members, func(m member) bool { return m.Name == name && len(m.ClientURLs) > 0 })
	if i < 0 {
		return newCondition(kind, "False", "NotAMember", "Node is not a member of the etcd cluster")
	}
	if members[i].IsLearner {
		return newCondition(kind, "False", "MemberIsLearner",
			"Node has not been promoted to voting member of the etcd cluster")
	}
	c := s.etcdAt(members[i].ClientURLs[0])
	defer c.close()
	if err := c.post(ctx, "/v3/maintenance/status", struct{}{}, nil); err != nil {
		return newCondition(kind, "False", "Unhealthy", "Node is unhealthy")
	}
	return newCondition(kind, "True", "MemberNotLearner", "Node is a voting member of the etcd cluster")
}
