package imagebuild

import (
	"bytes"
	"os"
	"strings"
	"testing"

	"github.com/prole-image/prole-image/internal/lab/fixture"
	"github.com/prole-image/prole-image/internal/lib/download"
	"github.com/prole-image/prole-image/internal/project"
	"github.com/prole-image/prole-image/internal/provision/bundle"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/paths"
)

func TestAnAgentsImageAndBundleHoldNoServersSettings(t *testing.T) {
	t.Parallel()
	w := newWorkspace(t, plainConfig+`servers: 3
k3s: {server: {etcd-s3-secret-key: hunter2-all, cluster-cidr: 10.52.0.0/16}}
nodes: [{match: abcd1234, k3s: {server: {etcd-s3-access-key: hunter2-one}}}]`)
	layout := fixture.RaspiOSTrixie
	o := w.local(layout, fixture.Build(t, layout), "auto.img")
	w.build(o)
	if text := contents(t, o.Output)[paths.Manifest]; strings.Count(text, "hunter2") != 2 {
		t.Errorf("an image that may serve has:\n%s", text)
	}

	// On top of the first image, whose freed blocks must not keep them either.
	o.Role, o.Base, o.Output = config.RoleAgent, o.Output, w.path("agent.img")
	w.build(o)
	if bytes.Contains(read(t, o.Output), []byte("hunter2")) {
		t.Error("the agent's image holds a server's secret")
	}
	if !strings.Contains(contents(t, o.Output)[paths.Manifest], "10.52.0.0/16") {
		t.Error("the agent does not know the pods' range")
	}

	var err error
	o.Project, err = project.Open(w.path("prole.yaml"))
	must(t, err)
	o.Cache, err = download.OpenCache(w.cache)
	must(t, err)
	defer o.Cache.Close()
	o.Base, o.Output = "", w.path("agent.tar.gz")
	_, err = Bundle(t.Context(), o, "")
	must(t, err)
	f, err := os.Open(o.Output)
	must(t, err)
	defer f.Close()
	spec, err := bundle.Read(f, t.TempDir())
	must(t, err)
	all, own := spec.Config.K3s.Server, spec.Config.Nodes[0].K3s.Server
	if len(all) != 1 || len(own)+len(spec.Node.K3s.Server) > 0 {
		t.Errorf("the agent's bundle has the server keys %v and %v", all, own)
	}
}
