//go:build linux

package main

import (
	"context"
	"crypto/tls"
	"errors"
	"os"
	"path/filepath"
	"time"
)

const (
	kineAddress        = "127.0.0.1:2399"
	kineGatewayAddress = "127.0.0.1:2398"
)

// kineGateway takes the calls that etcd's JSON gateway does.
var kineGateway = newClient("http://"+kineGatewayAddress, &tls.Config{}, apiTimeout)

// openSQLite starts kine, for a lone server or one that is to move into etcd, and takes the bootstrap data from it.
func (s *server) openSQLite(g *group) error {
	if s.store != loneStore && s.store != migratedEtcd {
		return nil
	}
	if err := errors.Join(os.MkdirAll(filepath.Dir(s.data(stateDB)), 0o700),
		os.RemoveAll(s.bootstrapPath())); err != nil {
		return err
	}
	ctx, stop := context.WithCancel(g.ctx)
	s.stopKine = stop
	g.spawn(ctx, s.command(ctx, "kine", s.data(stateDB), kineAddress, kineGatewayAddress))
	return retry(ctx, 200*time.Millisecond, "info", "Waiting for kine: ", func() error {
		data, err := readSeal(ctx, kineGateway)
		return errors.Join(err, os.MkdirAll(filepath.Dir(s.bootstrapPath()), 0o700), s.keepSeal(data))
	})
}

// migrate copies Kubernetes' objects from SQLite into a new etcd, one by one.
func (s *server) migrate(ctx context.Context) error {
	if s.store != migratedEtcd {
		return nil
	}
	logf("info", "Migrating content from sqlite to etcd")
	var all struct{ Kvs []keyValue }
	objects := keyValue{Key: []byte("/registry/"), End: []byte("/registry0")}
	if err := kineGateway.post(ctx, "/v3/kv/range", objects, &all); err != nil {
		return err
	}
	for _, kv := range all.Kvs {
		if err := s.etcd.post(ctx, "/v3/kv/put", kv, nil); err != nil {
			return err
		}
	}
	s.stopKine()
	return os.Rename(s.data(stateDB), s.data(stateDB+".migrated"))
}
