//go:build linux

package main

import (
	"bytes"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"strconv"
	"time"
)

// A storeKind is the datastore that a server starts.
type storeKind int

const (
	loneStore    storeKind = iota // SQLite, through kine
	newEtcd                       // the first member of a new cluster
	joinedEtcd                    // a new member of an existing cluster
	resumedEtcd                   // an existing member
	migratedEtcd                  // the lone store, turned into a first member
)

const (
	stateDB = "server/db/state.db"
	etcdDir = "server/db/etcd"
)

func (k storeKind) clientURL() string {
	if k == loneStore {
		return "http://" + kineAddress
	}
	return "https://127.0.0.1:2379"
}

// hasData reports whether the datastore has ever run. For SQLite, openSQLite has found out.
func (s *server) hasData() bool {
	if s.store == loneStore || s.store == migratedEtcd {
		return exists(s.bootstrapPath())
	}
	return exists(s.data(etcdDir, "member/wal"))
}

func (s *server) memberURL(port uint16) string {
	return "https://" + netip.AddrPortFrom(s.ips[0], port).String()
}

// chooseStore decides as k3s does, which never looks for a live cluster.
func (s *server) chooseStore() (storeKind, error) {
	if exists(s.data(etcdDir, "tombstone")) {
		logf("info", "tombstone file has been detected, removing data dir to rejoin the cluster")
		err := os.Rename(s.data(etcdDir), s.data(etcdDir+"-old-"+strconv.FormatInt(time.Now().Unix(), 10)))
		if err != nil {
			return 0, err
		}
	}
	url, clusterInit := s.cfg.text("server"), s.cfg.on("cluster-init")
	switch {
	case exists(s.data(etcdDir, "member/wal")):
		return resumedEtcd, nil
	case url != "" && s.token != "":
		return joinedEtcd, nil
	case url != "" && clusterInit:
		return 0, errors.New("token is required to join a cluster")
	case clusterInit && exists(s.data(stateDB)):
		return migratedEtcd, nil
	case clusterInit:
		return newEtcd, nil
	}
	return loneStore, nil
}

// startDatastore returns once etcd serves reads, which without a quorum is never.
func (s *server) startDatastore(g *group) error {
	if s.store == loneStore {
		return nil
	}
	args, err := s.memberArgs(g)
	if err != nil {
		return err
	}
	args = append(args, "--data-dir="+s.data(etcdDir), "--log-level=warn", "--experimental-warning-apply-duration=10s")
	if s.cfg.on("cluster-reset") {
		args = append(args, "--force-new-cluster")
	}
	cmd := s.command(g.ctx, "etcd", args...)
	cmd.Stderr = tombstoneWriter(s.data(etcdDir, "tombstone"))
	g.spawn(g.ctx, cmd)
	err = retry(g.ctx, 500*time.Millisecond, "info", "Waiting for etcd server to become available: ", func() error {
		return s.etcd.post(g.ctx, "/v3/kv/range", struct {
			Key []byte `json:"key"`
		}{[]byte("health")}, nil)
	})
	if err != nil {
		return err
	}
	return s.checkMembership(g.ctx)
}

func (s *server) memberArgs(g *group) (args []string, err error) {
	s.memberName, err = readOrCreate(s.data(etcdDir, "name"), s.name+"-"+randomHex(4))
	if err != nil {
		return nil, err
	}
	cluster, state := s.memberName+"="+s.memberURL(2380), "new"
	if s.store == joinedEtcd {
		state = "existing"
		cluster, err = s.joinEtcd(g.ctx)
		if err != nil {
			return nil, fmt.Errorf("etcd cluster join failed: %w", err)
		}
	}
	return append([]string{
		"--name=" + s.memberName, "--initial-cluster=" + cluster, "--initial-cluster-state=" + state,
		"--listen-client-urls=" + s.store.clientURL() + "," + s.memberURL(2379),
		"--listen-metrics-urls=http://127.0.0.1:2381",
		"--advertise-client-urls=" + s.memberURL(2379),
		"--listen-peer-urls=https://127.0.0.1:2380," + s.memberURL(2380),
		"--initial-advertise-peer-urls=" + s.memberURL(2380),
		"--client-cert-auth", "--trusted-ca-file=" + s.tls("etcd/server-ca.crt"),
		"--cert-file=" + s.tls("etcd/server-client.crt"), "--key-file=" + s.tls("etcd/server-client.key"),
		"--peer-client-cert-auth", "--peer-trusted-ca-file=" + s.tls("etcd/peer-ca.crt"),
		"--peer-cert-file=" + s.tls("etcd/peer-server-client.crt"),
		"--peer-key-file=" + s.tls("etcd/peer-server-client.key"),
		"--heartbeat-interval=500", "--election-timeout=5000",
	}, s.cfg.extraArgs("etcd-arg")...), nil
}

// A tombstoneWriter passes etcd's log on, and creates the file that it names
// when etcd learns of its own removal. The exit status does not tell.
type tombstoneWriter string

func (path tombstoneWriter) Write(p []byte) (int, error) {
	// The second is a panic, when a request arrives between the removal and the exit.
	if bytes.Contains(p, []byte("permanently removed from the cluster")) ||
		bytes.Contains(p, []byte("failed to find local ID in cluster members")) {
		logf("info", "this node has been removed from the cluster - please restart k3s to rejoin the cluster")
		if err := writeFile(string(path), nil, 0o600); err != nil {
			return 0, err
		}
	}
	return os.Stderr.Write(p)
}
