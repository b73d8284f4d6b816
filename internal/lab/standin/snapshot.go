//go:build linux

package main

import (
	"cmp"
	"context"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"
)

const resetFlag = "server/db/reset-flag"

// resetCluster is `k3s server --cluster-reset`, with or without a snapshot to restore.
func resetCluster(g *group, n *node) error {
	s, file := &server{node: n}, n.cfg.text("cluster-reset-restore-path")
	switch {
	case n.cfg.text("server") != "":
		return errors.New(
			"cannot perform cluster-reset while server URL is set - remove server from configuration before resetting")
	case n.cfg.text("token") == "" && !exists(n.data("server/token")):
		return fmt.Errorf("%s does not exist, please pass --token to complete the restoration", n.data("server/token"))
	case filepath.Ext(file) == ".zip":
		// As v1.35.5 and v1.36.3 do, which put the snapshot directory in front of an absolute path.
		return fmt.Errorf("open %s: no such file or directory", n.data("server/db/snapshots", file))
	case n.cfg.on("etcd-s3") && file != "":
		return errors.New("the stand-in has no S3 to fetch a snapshot from")
	case exists(n.data(resetFlag)):
		return errors.New("cluster-reset was successfully performed, " +
			"please remove the cluster-reset flag and start k3s normally")
	}
	if file == "" {
		return s.resetMembership(g)
	}
	if exists(n.data(etcdDir)) {
		if err := os.Rename(n.data(etcdDir), n.data(fmt.Sprint(etcdDir, "-old-", time.Now().Unix()))); err != nil {
			return err
		}
	}
	if err := s.readSettings(g.ctx); err != nil {
		return err
	}
	s.store, s.memberName = resumedEtcd, s.name+"-"+randomHex(4)
	peer := s.memberURL(2380)
	if err := errors.Join(os.RemoveAll(s.data(stateDB)),
		s.command(g.ctx, "etcdctl", "snapshot", "restore", n.path(file), "--data-dir="+s.data(etcdDir),
			"--name="+s.memberName, "--initial-cluster="+s.memberName+"="+peer,
			"--initial-advertise-peer-urls="+peer).Run()); err != nil {
		return fmt.Errorf("restore the snapshot: %w", err)
	}

	// The CAs are in the snapshot, so etcd first runs without any.
	g.spawn(g.ctx, s.command(g.ctx, "etcd", "--data-dir="+s.data(etcdDir), "--log-level=error", "--name="+s.memberName,
		"--listen-client-urls="+loneStore.clientURL(), "--advertise-client-urls="+loneStore.clientURL(),
		"--listen-peer-urls=http://127.0.0.1:2400"))
	var data *bootstrapData
	err := retry(g.ctx, 500*time.Millisecond, "info", "Waiting for etcd server to become available: ",
		func() (err error) {
			data, err = readSeal(g.ctx, newClient(loneStore.clientURL(), &tls.Config{}, supervisorTimeout))
			return err
		})
	g.fail(context.Canceled)
	_ = g.wait() // it has just been told to end
	if err != nil || data == nil || data.PasswordDigest != digest([]byte(s.password)) {
		return cmp.Or(err, errOtherToken)
	}
	text, err := json.Marshal(data)
	logf("info", "Managed etcd cluster membership has been reset, restart without --cluster-reset flag now")
	return errors.Join(err, writeDurably(s.bootstrapPath(), text),
		writeFile(s.data(etcdDir, "name"), []byte(s.memberName), 0o600), writeFile(s.data(resetFlag), nil, 0o600))
}

// resetMembership does as k3s: the member takes a new name, etcd is forced to drop the others, and it is told
// the member's address of today.
func (s *server) resetMembership(g *group) error {
	defer func() {
		g.fail(context.Canceled)
		_ = g.wait() // it has just been told to end
	}()
	name := s.name + "-" + randomHex(4)
	for _, step := range []func() error{
		func() error { return s.readSettings(g.ctx) },
		func() error { return s.loadBootstrap(g.ctx) },
		func() error { return s.reconcile(g.ctx) },
		s.issueCertificates,
		func() error { return writeFile(s.data(etcdDir, "name"), []byte(name), 0o600) },
		func() error { return writeFile(s.data(resetFlag), nil, 0o600) },
		func() error { return s.startDatastore(g) },
	} {
		if err := step(); err != nil {
			return cmp.Or(context.Cause(g.ctx), err)
		}
	}
	logf("info", "Managed etcd cluster membership has been reset, restart without --cluster-reset flag now")
	return nil
}
