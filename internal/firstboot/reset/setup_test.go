//go:build linux

package reset

import (
	"strings"
	"testing"

	"github.com/prole-image/prole-image/internal/paths"
	"github.com/prole-image/prole-image/internal/provision/record"
)

func TestAResetKeepsTheSetUpAndTheFurtherVolumes(t *testing.T) {
	const (
		manifest, packaged = k3sDir + "/server/manifests/mine.yaml", k3sDir + "/server/manifests/coredns.yaml"
		template           = k3sDir + "/agent/etc/containerd/config.toml.tmpl"
		longhorn, source   = "/var/lib/longhorn", paths.MovedDir + "/var-lib-longhorn"
	)
	forEveryOption(t, func(t *testing.T, opts Options) {
		m := newCard(t)
		m.write(template) // the base's, under the mount
		m.mountPoint(paths.DataMount)
		m.tmpfs(paths.DataMount)
		m.enrol(`{"version":1,"key":"k","uuid":"d15c"}`, `{"version":1,"clusterID":"c1","dataUUID":"d15c"}`)
		m.mountPoint(longhorn)
		m.bind(source, longhorn)
		m.write(template, manifest, packaged, longhorn+"/replica")
		m.put(record.Path, `{"version":1,"files":{"`+manifest+`":{"left":"sha256:00"}}}`)

		plan, err := m.Plan(t.Context(), opts)
		m.must(err)
		listed := plan.Stays
		if opts.EraseData {
			listed = plan.Goes
		}
		if !strings.Contains(strings.Join(listed, "\n"), longhorn) {
			t.Errorf("the plan is\n%s", plan)
		}
		m.reset(opts)
		m.gone(packaged)
		if m.has(source+"/replica") == opts.EraseData || m.mounted(longhorn) == opts.Uninstall {
			t.Errorf("the volume is there: %v, and mounted: %v", m.has(source+"/replica"), m.mounted(longhorn))
		}
		if opts.Uninstall {
			m.write(longhorn + "/mine") // the directory is its owner's again
			return
		}
		m.intact(manifest, template)
		after := m.files()
		m.reset(opts)
		m.sameFiles(after)
	})
}
