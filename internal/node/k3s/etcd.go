package k3s

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"net/netip"
	"strings"

	corev1 "k8s.io/api/core/v1"
)

// EtcdMember is a member as etcd lists it.
type EtcdMember struct {
	// Name is the node's name and a random suffix. It is empty until the member has started.
	Name      string   `json:"name"`
	PeerURLs  []string `json:"peerURLs"`
	IsLearner bool     `json:"isLearner"`
}

// MemberAnnotation gives a server's Node the name of its member.
const MemberAnnotation = "etcd.k3s.cattle.io/node-name"

// Node is the name of the member's Node. That need not be in the member's own, as under with-node-id.
func (m EtcdMember) Node(servers []corev1.Node) string {
	for _, node := range servers {
		if m.Name != "" && node.Annotations[MemberAnnotation] == m.Name {
			return node.Name
		}
	}
	return m.Name[:max(0, strings.LastIndex(m.Name, "-"))]
}

// Address is the one by which the other members know it.
func (m EtcdMember) Address() netip.Addr {
	for _, url := range m.PeerURLs {
		if addr, err := netip.ParseAddrPort(strings.TrimPrefix(url, "https://")); err == nil {
			return addr.Addr()
		}
	}
	return netip.Addr{}
}

// Members asks this server's k3s, as a joining server does.
func (e Etcd) Members(ctx context.Context) ([]EtcdMember, error) {
	answer, err := e.in.askSupervisor(ctx, http.MethodGet, "/db/info", nil)
	if err != nil {
		return nil, fmt.Errorf("list etcd's members: %w", err)
	}
	defer answer.Body.Close()
	var info struct {
		Members []EtcdMember `json:"members"`
	}
	err = json.NewDecoder(answer.Body).Decode(&info)
	if answer.StatusCode != http.StatusOK || err != nil || len(info.Members) == 0 {
		return nil, fmt.Errorf("list etcd's members: k3s answered %s, with none", answer.Status)
	}
	return info.Members, nil
}
