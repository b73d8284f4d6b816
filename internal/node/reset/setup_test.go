//go:build linux

package reset

import (
	"strings"
	"testing"

	"github.com/prole-image/prole-image/internal/provision/record"
	"github.com/prole-image/prole-image/internal/shared/paths"
)

func TestAResetKeepsTheSetUpAndTheFurtherVolumes(t *testing.T) {
	const (
		manifest, packaged = k3sDir + "/server/manifests/mine.yaml", k3sDir + "/server/manifests/coredns.yaml"
		template           = k3sDir + "/agent/etc/containerd/config.toml.tmpl"
		longhorn, source   = "/var/lib/longhorn", paths.MovedDir + "/var-lib-longhorn"
	)
	forEveryOption(t, func(t *testing.T, opts Options) {
		m := newFlashed(t)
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

func TestAResetClearsAKubeletsOwnDirectory(t *testing.T) {
	forEveryOption(t, func(t *testing.T, opts Options) {
		m := newMachine(t)
		const bound, owners, volume = "/srv/kubelet", "/mnt/ssd", "/mnt/nas/table"
		m.mountPoint(bound)
		m.bind(paths.MovedDir+"/srv-kubelet", bound)
		m.tmpfs(owners)
		m.link("/ssd", owners)
		m.put("/etc/rancher/k3s/config.yaml", "kubelet-arg: [root-dir="+bound+"]")
		m.put("/etc/rancher/k3s/config.yaml.d/a.yaml", "kubelet-arg+: --root-dir=/ssd/")
		m.tmpfs(owners + "/pki/mine")
		kept := []string{volume, owners + "/photos/1.jpg", owners + "/pki/mine/key"}
		m.write(kept...)
		for _, root := range []string{bound, owners} {
			m.bind("/mnt/nas", root+"/pods/1/volumes/nfs")
			m.bind("/mnt/nas", root+"/plugins/csi/global")
			m.write(root+"/pods/1/volumes/empty/scratch", root+"/cpu_manager_state")
		}
		m.reset(opts)
		m.intact(kept...)
		for _, root := range []string{bound, paths.MovedDir + "/srv-kubelet", owners} {
			m.gone(root+"/pods", root+"/plugins", root+"/cpu_manager_state")
		}
	})
}
