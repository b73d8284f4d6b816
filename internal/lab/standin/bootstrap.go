//go:build linux

package main

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"
)

// bootstrapFiles, under server/tls, are the same on every server of a cluster.
var bootstrapFiles = strings.Fields(`server-ca.crt server-ca.key client-ca.crt client-ca.key
	request-header-ca.crt request-header-ca.key etcd/server-ca.crt etcd/server-ca.key
	etcd/peer-ca.crt etcd/peer-ca.key service.key`)

// bootstrapData is those files, and which server password they belong to. A copy of
// etcd's is kept in its directory, so that it can be read before there is a quorum.
type bootstrapData struct {
	PasswordDigest string
	Files          map[string]bootstrapFile
}

type bootstrapFile struct {
	Timestamp time.Time
	Content   []byte
}

func (s *server) bootstrapPath() string {
	if s.store == loneStore {
		return s.path("/run/standin/bootstrap.json")
	}
	return s.data(etcdDir, "standin-bootstrap.json")
}

// loadBootstrap puts the cluster's CAs in place, from the server that this one
// joins or from the datastore that it already has.
func (s *server) loadBootstrap(ctx context.Context) error {
	var data bootstrapData
	switch {
	case s.store == joinedEtcd:
		if err := s.download(ctx, &data); err != nil {
			return err
		}
	case !s.hasData():
		return nil
	default:
		text, err := os.ReadFile(s.bootstrapPath())
		if err := errors.Join(err, json.Unmarshal(text, &data)); err != nil {
			return fmt.Errorf("read %s: %w", s.bootstrapPath(), err)
		}
		s.sealedWith = data.PasswordDigest
	}
	var newer []string
	stale := map[string][]byte{}
	for _, name := range bootstrapFiles {
		path, want := s.tls(name), data.Files[name]
		if have, _ := os.ReadFile(path); bytes.Equal(have, want.Content) {
			continue
		}
		if info, err := os.Stat(path); err == nil && info.ModTime().Sub(want.Timestamp) >= 3*time.Second {
			newer = append(newer, path)
		}
		stale[path] = want.Content
	}
	if len(newer) > 0 {
		return fmt.Errorf("%s newer than datastore and could cause a cluster outage", strings.Join(newer, ", "))
	}
	for path, content := range stale {
		if err := writeFile(path, content, 0o600); err != nil {
			return err
		}
	}
	return nil
}

func (s *server) saveBootstrap() error {
	if s.hasData() {
		return nil
	}
	data := bootstrapData{PasswordDigest: digest([]byte(s.password)), Files: map[string]bootstrapFile{}}
	for _, name := range bootstrapFiles {
		content, err := os.ReadFile(s.tls(name))
		if err != nil {
			return err
		}
		data.Files[name] = bootstrapFile{Timestamp: time.Now(), Content: content}
	}
	text, err := json.Marshal(data)
	if err := errors.Join(err, os.MkdirAll(filepath.Dir(s.bootstrapPath()), 0o700)); err != nil {
		return err
	}
	return writeDurably(s.bootstrapPath(), text)
}

// peer returns a client of the server that this one joins.
func (s *server) peer(bundle []byte, user, password string) *client {
	c := newClient(strings.TrimSuffix(s.cfg.text("server"), "/"), trusting(bundle), supervisorTimeout)
	c.header.Set("Authorization", token{password: password}.authorization(user))
	return c
}

// download does not retry: a joining server exits, and systemd starts it again.
func (s *server) download(ctx context.Context, data *bootstrapData) error {
	t, err := parseToken(s.token)
	if err != nil {
		return err
	}
	bundle, err := trustServer(ctx, strings.TrimSuffix(s.cfg.text("server"), "/"), t)
	if err != nil {
		return fmt.Errorf("failed to validate token: %w", err)
	}
	var theirs sharedConfig
	if err := s.peer(bundle, "node", s.agentPassword).get(ctx, "/v1-k3s/config", &theirs); err != nil {
		logf("warning", "Skipping cluster configuration validation: %v", err)
	} else if differing := s.shared.differences(theirs); len(differing) > 0 {
		for _, name := range differing {
			logf("warning", "critical configuration mismatched: %s", name)
		}
		return errors.New("critical configuration value mismatch between servers")
	}
	if err := s.peer(bundle, "server", t.password).get(ctx, "/v1-k3s/server-bootstrap", data); err != nil {
		return fmt.Errorf("failed to bootstrap cluster data: %w", err)
	}
	s.password = t.password
	return nil
}

// sharedConfig holds, by flag, the values that all servers must agree on.
// Agents learn from it too.
type sharedConfig map[string]string

func newSharedConfig(cfg config, serviceIP netip.Addr) sharedConfig {
	shared := sharedConfig{"disable-servicelb": strconv.FormatBool(slices.Contains(cfg.list("disable"), "servicelb"))}
	for _, name := range strings.Fields(`cluster-cidr service-cidr cluster-domain disable-cloud-controller
		disable-helm-controller disable-network-policy egress-selector-mode embedded-registry flannel-backend
		flannel-external-ip flannel-ipv6-masq secrets-encryption secrets-encryption-provider supervisor-metrics`) {
		shared[name] = cfg.text(name)
	}
	tenth := serviceIP
	for range 9 {
		tenth = tenth.Next()
	}
	shared["cluster-dns"] = cmp.Or(cfg.text("cluster-dns"), tenth.String())
	return shared
}

func (c sharedConfig) differences(other sharedConfig) []string {
	return slices.DeleteFunc(slices.Sorted(maps.Keys(c)), func(name string) bool { return c[name] == other[name] })
}
