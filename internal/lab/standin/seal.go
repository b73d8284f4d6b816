//go:build linux

package main

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"net/http"
	"os"
	"time"
)

// sealKey holds the bootstrapData in the datastore itself, so that a new token reaches every member,
// and a snapshot has the CAs.
const sealKey = "/bootstrap/standin"

var errOtherToken = errors.New("bootstrap data already found and encrypted with different token")

type keyValue struct {
	Key   []byte `json:"key"`
	Value []byte `json:"value,omitempty"`
	End   []byte `json:"range_end,omitempty"`
}

func (s *server) serverPassword() string { return *cmp.Or(s.rotated.Load(), &s.password) }

// readSeal returns nil for a datastore that has none yet.
func readSeal(ctx context.Context, etcd *client) (data *bootstrapData, _ error) {
	var found struct{ Kvs []keyValue }
	if err := etcd.post(ctx, "/v3/kv/range", keyValue{Key: []byte(sealKey)}, &found); err != nil ||
		len(found.Kvs) == 0 {
		return nil, err
	}
	err := json.Unmarshal(found.Kvs[0].Value, &data)
	return data, err
}

func (s *server) writeSeal(ctx context.Context, password string) error {
	var data bootstrapData
	text, err := os.ReadFile(s.bootstrapPath())
	if err := errors.Join(err, json.Unmarshal(text, &data)); err != nil {
		return err
	}
	data.PasswordDigest = digest([]byte(password))
	text, err = json.Marshal(data)
	if err != nil {
		return err
	}
	if err := s.etcd.post(ctx, "/v3/kv/put", keyValue{Key: []byte(sealKey), Value: text}, nil); err != nil {
		return err
	}
	return s.keepSeal(&data)
}

// keepSeal notes what this member's own copy of the datastore now has.
func (s *server) keepSeal(data *bootstrapData) error {
	text, err := json.Marshal(data)
	if old, _ := os.ReadFile(s.bootstrapPath()); err != nil || data == nil || bytes.Equal(old, text) {
		return err
	}
	return writeDurably(s.bootstrapPath(), text)
}

// followSeal does that for a token that is rotated on another member.
func (s *server) followSeal(ctx context.Context) {
	for ctx.Err() == nil && s.store != loneStore {
		if data, err := readSeal(ctx, s.etcd); err == nil {
			_ = s.keepSeal(data) // the next round tries again
		}
		time.Sleep(3 * time.Second)
	}
}

// reconcile checks the token before etcd starts: with the server to join,
// or else with this member's own copy, however old.
func (s *server) reconcile(ctx context.Context) error {
	if s.store != resumedEtcd {
		return nil
	}
	if s.cfg.text("server") != "" {
		bundle, _ := os.ReadFile(s.tls("server-ca.crt"))
		ctx, cancel := context.WithTimeout(ctx, 5*time.Second)
		defer cancel()
		if s.peer(bundle, "server", s.password).get(ctx, "/v1-k3s/server-bootstrap", new(bootstrapData)) == nil {
			s.sealedWith = ""
			return nil
		}
	}
	if db, _ := os.ReadFile(s.data(etcdDir, "member/snap/db")); !bytes.Contains(db, []byte(sealKey)) {
		return errors.New(
			"no bootstrap data found in datastore - check server token value and verify datastore integrity")
	}
	if s.sealedWith != digest([]byte(s.password)) {
		return errOtherToken
	}
	return nil
}

// checkSeal fails for a server whose token is not the datastore's.
func (s *server) checkSeal(ctx context.Context) error {
	var data *bootstrapData
	if err := retry(ctx, time.Second, "info", "Waiting to read the bootstrap data: ", func() (err error) {
		data, err = readSeal(ctx, s.etcd)
		return err
	}); err != nil {
		return err
	}
	if err := s.keepSeal(data); err != nil {
		return err
	}
	switch own := digest([]byte(s.password)); {
	case data != nil && data.PasswordDigest == own:
		return nil
	case data != nil, s.sealedWith != "" && s.sealedWith != own:
		return errOtherToken
	}
	return s.writeSeal(ctx, s.password)
}

func (s *server) rotateToken(w http.ResponseWriter, r *http.Request, _ identity) {
	var request struct{ NewToken string }
	err := json.NewDecoder(r.Body).Decode(&request)
	password := cmp.Or(passwordFor("server", request.NewToken), randomHex(16))
	// The files come first, as in k3s, so they prove nothing about the datastore.
	if err == nil {
		s.rotated.Store(&password)
		err = s.writeTokens()
	}
	if err == nil {
		err = s.writeSeal(r.Context(), password)
	}
	if err != nil {
		http.Error(w, err.Error(), http.StatusInternalServerError)
	}
}
