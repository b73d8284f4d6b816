//go:build linux

package main

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"net"
	"net/http"
	"slices"
)

const (
	controlPlaneLabel = "node-role.kubernetes.io/control-plane"
	etcdLabel         = "node-role.kubernetes.io/etcd"
	etcdFinalizer     = "wrangler.cattle.io/managed-etcd-controller"

	memberNameKey    = "etcd.k3s.cattle.io/node-name"
	memberAddressKey = "etcd.k3s.cattle.io/node-address"
	removeKey        = "etcd.k3s.cattle.io/remove"
	removedKey       = "etcd.k3s.cattle.io/removed-node-name"
)

// followNodes acts on every Node and then on changes, for a short while; each
// call thus retries what failed in the last. known carries over between calls.
func (s *server) followNodes(ctx context.Context, known map[string]nodeObject) error {
	var all list[nodeObject]
	if err := s.api.get(ctx, nodesPath, &all); err != nil {
		return err
	}
	see := func(n nodeObject, deleted bool) {
		if name := n.Metadata.Name; deleted {
			delete(known, name)
			warn(ctx, "delete the password of node "+name, s.api.remove(ctx, passwordPath(name)))
		} else {
			known[name] = n
			warn(ctx, "update node "+name, s.reconcileNode(ctx, n.Metadata))
		}
		s.publishAPIServers(known)
	}
	for name, n := range known {
		if !slices.ContainsFunc(all.Items, func(n nodeObject) bool { return n.Metadata.Name == name }) {
			see(n, true)
		}
	}
	for _, n := range all.Items {
		see(n, false)
	}
	stream, err := s.api.open(ctx, http.MethodGet,
		nodesPath+"?watch=true&timeoutSeconds=20&resourceVersion="+all.Metadata.ResourceVersion, nil)
	if err != nil {
		return err
	}
	defer stream.Close()
	for events := json.NewDecoder(stream); ; {
		var event struct {
			Type   string
			Object nodeObject
		}
		if err := events.Decode(&event); errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		see(event.Object, event.Type == "DELETED")
	}
}

func (s *server) publishAPIServers(known map[string]nodeObject) {
	addresses := []string{}
	for _, n := range known {
		for _, a := range n.Status.Addresses {
			if a.Type == "InternalIP" && n.Metadata.Labels[controlPlaneLabel] == "true" {
				addresses = append(addresses, net.JoinHostPort(a.Address, s.port()))
			}
		}
	}
	slices.Sort(addresses)
	s.apiservers.Store(&addresses)
}

// reconcileNode marks this server's own Node, and removes the etcd members of
// others. No server removes itself, since it could not finish the job.
func (s *server) reconcileNode(ctx context.Context, m metadata) error {
	path, deleting := nodesPath+"/"+m.Name, !m.DeletionTimestamp.IsZero()
	removing := m.Annotations[removeKey] == "true"
	if m.Name == s.name {
		want := metadata{Labels: map[string]string{controlPlaneLabel: "true"}}
		if s.store != loneStore {
			want.Labels[etcdLabel] = "true"
			want.Annotations = map[string]string{memberNameKey: s.memberName, memberAddressKey: s.ips[0].String()}
			want.Finalizers = []string{etcdFinalizer}
		}
		if deleting || removing || includes(m.Labels, want.Labels) && includes(m.Annotations, want.Annotations) {
			return nil
		}
		return s.api.patch(ctx, path, object{want})
	}
	name := m.Annotations[memberNameKey]
	if pending := deleting || removing && m.Annotations[removedKey] != name; s.store == loneStore || !pending {
		return nil
	}
	if m.Labels[etcdLabel] != "" {
		if err := s.removeMember(ctx, name, m.Annotations[memberAddressKey]); err != nil {
			return err
		}
	}
	done := metadata{Annotations: map[string]string{removedKey: name}}
	if deleting {
		done = metadata{DropFinalizers: []string{etcdFinalizer}}
	}
	if err := s.api.patch(ctx, path, object{done}); !refusedWith(err, http.StatusNotFound) {
		return err
	}
	return nil
}

func includes(have, want map[string]string) bool {
	for key, value := range want {
		if have[key] != value {
			return false
		}
	}
	return true
}

// reportVoters keeps the EtcdIsVoter condition of every etcd Node current.
func (s *server) reportVoters(ctx context.Context) error {
	members, err := s.members(ctx)
	if err != nil {
		return err
	}
	var nodes list[nodeObject]
	err = s.api.get(ctx, nodesPath+"?labelSelector="+etcdLabel, &nodes)
	for _, n := range nodes.Items {
		if c := s.voterCondition(ctx, members, n.Metadata.Annotations[memberNameKey]); !n.Status.has(c) {
			change := nodeObject{Status: nodeStatus{Conditions: []condition{c}}}
			err = errors.Join(err, s.api.patch(ctx, nodesPath+"/"+n.Metadata.Name+"/status", change))
		}
	}
	return err
}
