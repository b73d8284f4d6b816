// Package k3s knows where k3s keeps things, and writes what it is started with.
package k3s

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/prole-image/prole-image/internal/node/program"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/units"
)

// Port is where a server's supervisor and API listen.
const Port = 6443

// DefaultDataDir is where k3s keeps its data, unless it was adopted with another directory.
const DefaultDataDir = "/var/lib/rancher/k3s"

// k3s's default paths, and our two token files beside its config.
const (
	configFile     = "/etc/rancher/k3s/config.yaml"
	registriesFile = "/etc/rancher/k3s/registries.yaml"
	tokenFile      = "/etc/rancher/k3s/prole-token"
	agentTokenFile = "/etc/rancher/k3s/prole-agent-token"
	adminConfig    = "/etc/rancher/k3s/k3s.yaml"
	agentDir       = DefaultDataDir + "/agent"
	serverDir      = DefaultDataDir + "/server"
)

type Install struct {
	Root string
	// DataDir, if set, takes the place of DefaultDataDir.
	DataDir string
	Run     program.Runner
	// HTTP, if set, takes the place of the connections to k3s and etcd.
	HTTP http.RoundTripper
}

type (
	// Binary is k3s's program, which is on the boot disk and has a copy on the data disk.
	Binary struct{ in Install }
	// TokenFiles are those that config.yaml names.
	TokenFiles struct{ in Install }
	// Etcd is the datastore of a server that can have peers.
	Etcd struct{ in Install }
	// SQLite is the datastore of a lone server.
	SQLite struct{ in Install }
	// Kubelet is what k3s proves its node name with.
	Kubelet struct{ in Install }
	// Aside moves files out of k3s's way, into a directory named for one time. Nothing in it is ever deleted.
	Aside struct {
		in Install
		at time.Time
	}
)

func (i Install) Binary() Binary           { return Binary{i} }
func (i Install) Tokens() TokenFiles       { return TokenFiles{i} }
func (i Install) Etcd() Etcd               { return Etcd{i} }
func (i Install) SQLite() SQLite           { return SQLite{i} }
func (i Install) Kubelet() Kubelet         { return Kubelet{i} }
func (i Install) Aside(at time.Time) Aside { return Aside{i, at} }

func (i Install) path(elem ...string) string { return filepath.Join(i.Root, i.asK3sSees(elem...)) }

func (i Install) asK3sSees(elem ...string) string {
	name := filepath.Join(elem...)
	if rest, ok := strings.CutPrefix(name, DefaultDataDir); ok && i.DataDir != "" {
		return i.DataDir + rest
	}
	return name
}

// Authority returns the path of a file among a server's certificate authorities.
func (i Install) Authority(name string) string { return i.path(serverDir, "tls", name) }

func (i Install) exists(elem ...string) bool {
	_, err := os.Stat(i.path(elem...))
	return err == nil
}

func Unit(role config.Role) string {
	if role == config.RoleServer {
		return units.K3sServer
	}
	return units.K3sAgent
}

// AdminKubeconfig exists only on servers.
func (i Install) AdminKubeconfig() string { return i.path(adminConfig) }

// Kubeconfig works only while k3s runs.
func (k Kubelet) Kubeconfig() string { return k.in.path(agentDir, "kubelet.kubeconfig") }

// HasDatastore reports whether a server would resume a cluster rather than start one.
func (i Install) HasDatastore() bool { return i.Etcd().Exists() || i.SQLite().Exists() }

// Exists reports whether there is a SQLite datastore that has not been moved into etcd.
func (s SQLite) Exists() bool { return s.in.exists(serverDir, "db/state.db") }

// Exists reports whether etcd has data here.
func (e Etcd) Exists() bool { return e.in.exists(serverDir, "db/etcd/member/wal") }

// Left reports whether this member was removed, so that k3s's next start would set its datastore aside.
func (e Etcd) Left() bool { return e.in.exists(serverDir, "db/etcd/tombstone") }

// pool holds the certificates of one of a server's authorities.
func (i Install) pool(authority string) (*x509.CertPool, error) {
	bundle, err := os.ReadFile(i.Authority(authority))
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM(bundle)
	return roots, err
}

// askSupervisor calls this server's k3s with the server token.
func (i Install) askSupervisor(ctx context.Context, method, path string, body io.Reader) (*http.Response, error) {
	client := http.Client{Timeout: 15 * time.Second, Transport: i.HTTP}
	if i.HTTP == nil {
		roots, err := i.pool("server-ca.crt")
		if err != nil {
			return nil, err
		}
		client.Transport = &http.Transport{TLSClientConfig: &tls.Config{RootCAs: roots}, DisableKeepAlives: true}
	}
	req, err := http.NewRequestWithContext(ctx, method, fmt.Sprintf("https://127.0.0.1:%d%s", Port, path), body)
	if err != nil {
		return nil, err
	}
	req.SetBasicAuth("server", i.Tokens().Password())
	return client.Do(req)
}
