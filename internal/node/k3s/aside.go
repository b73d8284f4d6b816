package k3s

import (
	"bytes"
	"encoding/json"
	"encoding/pem"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/prole-image/prole-image/internal/lib/atomicfile"
	"github.com/prole-image/prole-image/internal/lib/filesum"
)

func (a Aside) Dir() string {
	// A rename cannot cross a bind mount, so both ends are spelled by way of the same one.
	return a.in.path(filepath.Dir(agentDir), "prole-set-aside", a.at.UTC().Format("20060102T150405Z"))
}

// Agent makes k3s fetch new certificates and a new list of servers.
// Images, containers and the node password stay where they are.
func (a Aside) Agent() error {
	return a.move(agentDir, "", []string{"*.crt", "*.key", "*.kubeconfig", "etc/k3s-agent*-load-balancer.json"})
}

// Etcd makes a server that etcd has removed join as a new member.
func (a Aside) Etcd() error {
	return a.move(serverDir, "server", []string{"db/etcd"})
}

// Snapshots saves an earlier cluster's snapshots from a new server's k3s, which would prune them as its own.
func (a Aside) Snapshots() error {
	return a.move(serverDir, "server", []string{"db/snapshots"})
}

// Cluster moves away all that ties k3s to its cluster. Volumes, snapshots and the user's files, such as
// manifests or an audit policy, stay. After an interruption it is called again with the same time.
func (a Aside) Cluster() error {
	state := []string{"db/*", "tls", "tls-[0-9]*", "cred", "etc", "*-token", "token"}
	if err := a.move(serverDir, "server", state, "db/snapshots"); err != nil {
		return err
	}
	if err := a.Agent(); err != nil {
		return err
	}
	if err := atomicfile.MkdirAll(a.Dir(), 0o700); err != nil {
		return err
	}
	for _, file := range []string{configFile, adminConfig, tokenFile, agentTokenFile, rotationFile} {
		if err := atomicfile.Move(a.in.path(file), filepath.Join(a.Dir(), filepath.Base(file))); err != nil {
			return err
		}
	}
	return nil
}

func (a Aside) move(from, to string, patterns []string, except ...string) error {
	for _, pattern := range patterns {
		matches, _ := fs.Glob(os.DirFS(a.in.path(from)), pattern) // the patterns are valid
		for _, name := range matches {
			if slices.Contains(except, name) {
				continue
			}
			target := filepath.Join(a.Dir(), to, name)
			err := errors.Join(atomicfile.MkdirAll(a.Dir(), 0o700), atomicfile.MkdirAll(filepath.Dir(target), 0o700))
			if err != nil {
				return err
			}
			if err := atomicfile.Rename(a.in.path(from, name), target); err != nil {
				return err
			}
		}
	}
	return nil
}

// k3s syncs none of the files that it writes, and trusts any that exists. A power cut in the half
// minute after it has written one leaves that file torn: empty, short, or filled with zeros.

const (
	nodePasswordFile = "/etc/rancher/node/password"
	// passwordLost exists while the cluster may still hold the hash of a password that this node no longer has.
	passwordLost = nodePasswordFile + ".lost"
	// programsWhole marks a directory of unpacked programs that has been checked and synced.
	programsWhole = ".prole-checked"
)

// remade are the files, below the data directory, that k3s makes again or takes from the datastore when they are gone.
var remade = []struct {
	patterns string
	whole    func([]byte) bool
}{
	{"agent/*.crt agent/*.key server/tls/*.crt server/tls/*.key server/tls/*/*.crt server/tls/*/*.key", wholePEM},
	{"agent/etc/k3s-*.json server/tls/dynamic-cert.json server/cred/encryption-config.json", json.Valid},
	{"server/cred/encryption-state.json", notBlank}, // for all its name, it is a word and a hash
	{"agent/*.kubeconfig server/cred/*.kubeconfig server/cred/ipsec.psk server/db/etcd/name", notBlank},
	{"server/cred/passwd", wholeLines},
}

func notBlank(data []byte) bool   { return len(bytes.Trim(data, " \r\n\x00")) > 0 }
func wholeLines(data []byte) bool { return bytes.HasSuffix(data, []byte("\n")) }

func wholePEM(data []byte) bool {
	blocks := 0
	for block, rest := pem.Decode(data); block != nil; block, rest = pem.Decode(rest) {
		blocks++
	}
	return blocks > 0 && blocks == bytes.Count(data, []byte("-----BEGIN"))
}

// Torn moves torn files out of the way of a k3s that is about to start, and returns their names.
func (a Aside) Torn() (torn []string, err error) {
	data := os.DirFS(a.in.path(DefaultDataDir))
	for _, kind := range remade {
		for pattern := range strings.FieldsSeq(kind.patterns) {
			names, _ := fs.Glob(data, pattern) // the patterns are valid
			for _, name := range names {
				// What cannot be read is left alone.
				if content, err := fs.ReadFile(data, name); err == nil && !kind.whole(content) {
					torn = append(torn, name)
				}
			}
		}
	}
	if current, err := os.Readlink(a.in.path(DefaultDataDir, "data/current")); err == nil {
		dir := filepath.Join("data", filepath.Base(current))
		broken := checkPrograms(a.in.path(DefaultDataDir, dir))
		if broken {
			torn = append(torn, dir)
		}
	}
	a.in.dropEmptyCNIState()
	return torn, a.move(DefaultDataDir, "torn", torn)
}

// checkPrograms compares what k3s has unpacked into dir with the checksums that came with it.
// Programs that are whole are synced and marked, so that they are read only once.
func checkPrograms(dir string) (torn bool) {
	if _, err := os.Stat(filepath.Join(dir, programsWhole)); err == nil {
		return false
	}
	list := filepath.Join(dir, "bin/.sha256sums")
	sums, err := os.ReadFile(list)
	if err != nil || !wholeLines(sums) {
		return err == nil
	}
	unsynced := syncFile(list)
	for line := range strings.Lines(string(sums)) {
		want, name, _ := strings.Cut(line, " ")
		file := filepath.Join(dir, "bin", strings.TrimSpace(name))
		if sum, err := filesum.Of(file); err != nil || sum != want {
			return err == nil
		}
		unsynced = errors.Join(unsynced, syncFile(file))
	}
	if unsynced == nil {
		_, _ = atomicfile.Write(filepath.Join(dir, programsWhole), nil, 0o644) // or they are read again
	}
	return false
}

func syncFile(name string) error {
	f, err := os.Open(name)
	if err != nil {
		return err
	}
	return errors.Join(f.Sync(), f.Close())
}

// dropEmptyCNIState removes the empty records of pods, which the kubelet would fail for ever to take down.
func (i Install) dropEmptyCNIState() {
	for _, pattern := range []string{"flannel/*", "results/*", "networks/*/*[.:]*"} {
		files, _ := filepath.Glob(i.path("/var/lib/cni", pattern)) // the patterns are valid
		for _, file := range files {
			if data, err := os.ReadFile(file); err == nil && !notBlank(data) {
				_ = os.Remove(file) // they are on the boot disk, which may take no write
			}
		}
	}
}

// tornPassword matches less than the 32 hex digits that k3s writes.
var tornPassword = regexp.MustCompile(`^(?:[0-9a-f]{0,31}\x00*|\s+)$`)

// ProvidePassword writes, durably, the password by which k3s proves its node name, unless there is a whole one.
// registered says that the cluster has seen one.
func (k Kubelet) ProvidePassword(registered bool) error {
	old, err := os.ReadFile(k.in.path(nodePasswordFile))
	absent := errors.Is(err, fs.ErrNotExist)
	if !absent && (err != nil || !tornPassword.Match(old)) {
		return err
	}
	if !absent || registered {
		if _, err := atomicfile.Write(k.in.path(passwordLost), nil, 0o600); err != nil {
			return err
		}
	}
	_, err = atomicfile.Write(k.in.path(nodePasswordFile), []byte(randomHex()[:32]+"\n"), 0o600)
	return err
}

// PasswordLost reports whether the password has been replaced, and the cluster has yet to forget the old one.
func (k Kubelet) PasswordLost() bool { return k.in.exists(passwordLost) }

// PasswordForgotten records that it has.
func (k Kubelet) PasswordForgotten() error { return os.Remove(k.in.path(passwordLost)) }
