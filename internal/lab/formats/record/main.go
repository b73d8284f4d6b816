//go:build linux

// Command record runs a small cluster, and writes all that it stores and sends into a new directory.
package main

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"filippo.io/age"
	"github.com/rogpeppe/go-internal/txtar"

	"github.com/prole-image/prole-image/internal/lab"
	"github.com/prole-image/prole-image/internal/lab/formats"
	"github.com/prole-image/prole-image/internal/lab/scenario"
	"github.com/prole-image/prole-image/internal/project"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/paths"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/trust"
)

const settings = `k3s: {server: {disable-scheduler: true, disable: [traefik]}}
registries: {mirrors: {registry.invalid: {endpoint: ["https://mirror.invalid"]}}}
drain: {timeout: 2m}
nodes:
  - {match: server, name: server}
  - {match: fresh, name: fresh}
  - {match: agent, name: agent, taints: [slow:NoSchedule], labels: {disk: %s}}`

func main() {
	if len(os.Args) != 2 {
		fmt.Fprintln(os.Stderr, "usage: record NEW-DIRECTORY")
		os.Exit(2)
	}
	dir, err := filepath.Abs(os.Args[1])
	if err == nil {
		err = os.Mkdir(dir, 0o755)
	}
	if err == nil {
		err = lab.Run("record", os.Stdout, func(t lab.T) { record(scenario.New(t, fmt.Sprintf(settings, "hdd")), dir) })
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "record:", err)
		os.Exit(1)
	}
}

type recorder struct {
	*scenario.Scene
	archive txtar.Archive
}

func record(s *scenario.Scene, dir string) {
	r := &recorder{Scene: s}
	r.archive.Comment = []byte("Every key and token here is a throwaway.\n")
	s.Timeout = 5 * time.Minute
	r.keepNode("card", s.Native("fresh", config.RoleAuto).Provision())
	server, agent := s.Native("server", config.RoleInit).Provision(), s.Native("agent", config.RoleAgent).Provision()
	for _, n := range []*scenario.Native{server, agent} {
		n.Start("-speed", "3")
		s.AwaitJoined(n.Addr)
	}
	s.UseNative(server)
	s.MustKubectl("create", "configmap", "recorded", "--from-literal=a=kept")

	// Before `apply`, whose files hold a whole node binary.
	identity, err := age.GenerateX25519Identity()
	s.Must(err)
	r.add("project/backup.key", []byte(identity.String()))
	r.run("backup", filepath.Join(dir, formats.Backup), "--recipient", identity.Recipient().String())
	s.AwaitJoined(server.Addr)
	r.keepNode("agent", agent)
	r.keep("project", filepath.Dir(s.Config), "/")
	r.add("wire/status.json", []byte(r.run("status", "--json")))
	r.enrol(server)

	s.Configure(fmt.Sprintf(settings, "ssd"))
	r.run("apply", "--yes")
	r.keepNode("server", server)
	s.Must(os.WriteFile(filepath.Join(dir, formats.Archive), txtar.Format(&r.archive), 0o644))
}

func (r *recorder) run(args ...string) string {
	out, err := r.CLI(args...)
	r.Must(err)
	return out
}

func (r *recorder) add(name string, data []byte) {
	if !bytes.HasSuffix(data, []byte("\n")) {
		name += formats.Unended
	}
	r.archive.Files = append(r.archive.Files, txtar.File{Name: name, Data: data})
}

func (r *recorder) keepNode(part string, n *scenario.Native) {
	r.keep(part, n.Path("/"), filepath.Dir(paths.Manifest), paths.NodeDir, "/etc/rancher/node",
		"/etc/rancher/k3s/prole-token")
}

// keep adds the files under some paths of root, but for programs.
func (r *recorder) keep(part, root string, names ...string) {
	for _, name := range names {
		r.Must(filepath.WalkDir(filepath.Join(root, name), func(file string, d fs.DirEntry, err error) error {
			if os.IsNotExist(err) || err == nil && d.IsDir() {
				return nil
			}
			data, err := os.ReadFile(file)
			if err == nil && len(data) > 0 && !bytes.ContainsRune(data, 0) && d.Name() != config.SchemaFile &&
				d.Name() != "k3s.sha256" {
				r.add(part+file[len(root):], data)
			}
			return err
		}))
	}
}

// enrol records the two calls by which a new machine joins.
func (r *recorder) enrol(server *scenario.Native) {
	p, err := project.Open(r.Config)
	r.Must(err)
	card, err := p.Key.ImageCredential(config.RoleAuto, p.Lock.Generation)
	r.Must(err)
	key, err := trust.NewKey()
	r.Must(err)
	csr, err := key.Request(r.AwaitJoined(server.Addr).ClusterID)
	r.Must(err)
	request, err := json.Marshal(protocol.Enrolment{Name: "newcomer", Role: config.RoleAuto, CSR: csr})
	r.Must(err)
	hello, err := formats.Post(r.Laptop, card, server.Addr, "/v1/hello", []byte("{}"))
	r.Must(err)
	grant, err := formats.Post(r.Laptop, card, server.Addr, "/v1/enrol", request)
	r.Must(err)
	r.add("wire/node.key", key.PEM())
	r.add("wire/hello.json", hello)
	r.add("wire/enrolment.json", request)
	r.add("wire/grant.json", grant)
}
