//go:build linux

package main

import (
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
	"time"
)

const (
	passwordSuffix = ".node-password.k3s"
	passwordType   = "k3s.cattle.io/node-password"
)

var errWrongPassword = errors.New("hash does not match")

func passwordPath(node string) string { return secretsPath + "/" + node + passwordSuffix }

// signKubelet gives a kubelet certificate to the holder of a name's password.
func (s *server) signKubelet(w http.ResponseWriter, r *http.Request, who identity) {
	refuse := func(code int, err error) {
		logf("error", "Sending HTTP %d response to %s: %v", code, r.RemoteAddr, err)
		http.Error(w, err.Error(), code)
	}
	name, password := strings.ToLower(r.Header.Get("k3s-Node-Name")), r.Header.Get("k3s-Node-Password")
	if name == "" || password == "" {
		refuse(http.StatusBadRequest, errors.New("node name or password not set"))
		return
	}
	if certified, isNode := strings.CutPrefix(who.Username, "system:node:"); isNode {
		if certified != name {
			refuse(http.StatusBadRequest, errors.New("header node name does not match auth node name"))
			return
		}
		if err := s.api.get(r.Context(), nodesPath+"/"+name, nil); err != nil {
			refuse(http.StatusUnauthorized, fmt.Errorf("unable to verify node identity: %w", err))
			return
		}
	}
	switch err := s.checkPassword(r.Context(), name, password); {
	case errors.Is(err, errWrongPassword) && name == s.name && strings.HasPrefix(r.RemoteAddr, "127.0.0.1:"):
		logf("warning", "NodePasswordValidationFailed: unable to verify password for node %s: %v", name, err)
	case errors.Is(err, errWrongPassword):
		refuse(http.StatusForbidden, fmt.Errorf("unable to verify password for node %s: %w", name, err))
		return
	case err != nil:
		refuse(http.StatusInternalServerError, err)
		return
	}
	ca, holder := s.clientCA, subject{name: "system:node:" + name, groups: []string{"system:nodes"}, usage: forClient}
	if strings.HasSuffix(r.URL.Path, "/serving-kubelet.crt") {
		hosts := append(strings.Split(r.Header.Get("k3s-Node-IP"), ","), name, "localhost", "127.0.0.1")
		ca, holder = s.serverCA, subject{name: name, usage: forServer, hosts: hosts}
	}
	sign(w, r, ca, holder)
}

// sign answers a certificate request.
func sign(w http.ResponseWriter, r *http.Request, ca *authority, holder subject) {
	der, _ := io.ReadAll(r.Body)
	request, err := x509.ParseCertificateRequest(der)
	if err != nil {
		http.Error(w, "the stand-in needs a certificate request: "+err.Error(), http.StatusBadRequest)
		return
	}
	chain, err := ca.sign(holder, request.PublicKey)
	if err != nil {
		http.Error(w, err.Error(), http.StatusInternalServerError)
		return
	}
	_, _ = w.Write(chain)
}

// checkPassword remembers the first password for a name and refuses any other.
// The hash is SHA-256 where k3s has scrypt, which takes seconds under emulation.
func (s *server) checkPassword(ctx context.Context, name, password string) error {
	hash := digest([]byte(name + ":" + password))
	var stored secretObject
	err := s.api.get(ctx, passwordPath(name), &stored)
	if refusedWith(err, http.StatusNotFound) {
		return s.api.post(ctx, secretsPath, secretObject{
			Metadata: metadata{Name: name + passwordSuffix}, Type: passwordType, Immutable: true,
			Data: map[string][]byte{"hash": []byte(hash)},
		}, nil)
	}
	if err == nil && string(stored.Data["hash"]) != hash {
		return errWrongPassword
	}
	return err
}

// sweepPasswords deletes those that are ten minutes old and have no Node.
func (s *server) sweepPasswords(ctx context.Context) error {
	var secrets list[object]
	err := s.api.get(ctx, secretsPath+"?fieldSelector=type%3D"+passwordType, &secrets)
	for _, secret := range secrets.Items {
		name := strings.TrimSuffix(secret.Metadata.Name, passwordSuffix)
		if time.Since(secret.Metadata.CreationTimestamp) > 10*time.Minute &&
			refusedWith(s.api.get(ctx, nodesPath+"/"+name, nil), http.StatusNotFound) {
			err = errors.Join(err, s.api.remove(ctx, passwordPath(name)))
		}
	}
	return err
}
