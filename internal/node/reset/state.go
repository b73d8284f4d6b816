//go:build linux

package reset

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/prole-image/prole-image/internal/node/storage"
	"github.com/prole-image/prole-image/internal/node/storage/blockdev"
	"github.com/prole-image/prole-image/internal/shared/paths"
)

// The targets of paths.Binds.
const (
	rancherBind  = "/var/lib/rancher"
	kubeletBind  = "/var/lib/kubelet"
	settingsBind = "/etc/rancher"
	podLogsBind  = "/var/log/pods"
)

// Within rancherBind.
const (
	agentDir     = "k3s/agent"
	imagesDir    = agentDir + "/images"
	serverDir    = "k3s/server"
	datastoreDir = serverDir + "/db"
	volumesDir   = "k3s/storage"
	unpackedDir  = "k3s/data"
	// agentAsideDir has the certificates of an agent that enrolled again.
	agentAsideDir = "k3s/prole-set-aside"
	// shutdownSnapshot is a backup from the last shutdown of the cluster.
	shutdownSnapshot = "k3s/prole-shutdown.tar.gz"
)

var snapshotDirs = []string{datastoreDir + "/snapshots", datastoreDir + "/.metadata"}

// tokenFile is within settingsBind.
const tokenFile = "k3s/prole-token"

const (
	memberFile  = paths.NodeDir + "/member.json"
	runDir      = "/run/k3s"
	netnsDir    = "/run/netns"
	netnsPrefix = "cni-"
	// cniNetwork is the name in flannel's CNI config.
	cniNetwork = "cbr0"
)

func (l *layout) bound(target string) place { return place{l.binds[target].live, "."} }
func (l *layout) rancher(rel string) place  { return place{l.binds[rancherBind].live, rel} }
func (l *layout) settings(rel string) place { return place{l.binds[settingsBind].live, rel} }

func (l *layout) onData(path string) place {
	return place{l.tree.resolve(paths.DataMount), rebase(path, paths.DataMount, ".")}
}

func (l *layout) snapshots() (places []place) {
	for _, dir := range snapshotDirs {
		places = append(places, l.rancher(dir))
	}
	return places
}

// volumes lists the further directories of the data disk that hold anything.
func (l *layout) volumes() (places []place) {
	for _, b := range l.moved {
		dir := l.bound(b.Target)
		if found, err := l.tree.list(dir); len(found) > 0 || err != nil {
			places = append(places, dir)
		}
	}
	return places
}

// lasting is what the node's directory has that is no part of a membership.
func (l *layout) lasting() []place {
	node := l.onData(paths.NodeDir)
	return []place{node.join("k3s"), node.join("k3s.sha256"), node.join("clock")}
}

// picker gathers places, and the errors of looking for them.
type picker struct {
	tree   *tree
	places []place
	err    error
}

func (p *picker) add(places ...place) { p.places = append(p.places, places...) }

func (p *picker) list(dir place, except ...place) []place {
	found, err := p.tree.list(dir, except...)
	p.err = errors.Join(p.err, err)
	return found
}

func (p *picker) addContent(dir place, except ...place) { p.add(p.list(dir, except...)...) }

// addSome picks from a directory that other software uses too.
func (p *picker) addSome(dir place, ours func(path string) bool) {
	p.add(slices.DeleteFunc(p.list(dir), func(f place) bool { return !ours(f.String()) })...)
}

// removeAll deletes nothing unless all the places could be listed.
func (p *picker) removeAll(ctx context.Context) error {
	if p.err != nil {
		return p.err
	}
	return p.tree.remove(ctx, p.places...)
}

func named(prefix string) func(string) bool {
	return func(path string) bool { return strings.HasPrefix(filepath.Base(path), prefix) }
}

// deleteState deletes all that k3s made, short of the membership.
func (j *job) deleteState(ctx context.Context) error {
	p := &picker{tree: j.tree}
	if j.hasDisk {
		j.pickFromDisk(p)
	}
	cni := j.tree.whole("/var/lib/cni")
	p.add(j.tree.whole(runDir), j.tree.whole("/run/flannel"), cni.join("flannel"), cni.join("networks/"+cniNetwork))
	p.addSome(cni.join("results"), named(cniNetwork+"-"))
	p.addSome(j.tree.whole("/var/log/containers"), func(path string) bool {
		return blockdev.Within(j.tree.linkTarget(path), podLogsBind)
	})
	// This one is mounted on itself.
	if netns := j.tree.resolve(netnsDir); !j.tree.isLink(netns) {
		p.addSome(place{netns, "."}, named(netnsPrefix))
	}
	// With its record of the last start, the service would not start a k3s of the same config.
	p.add(j.tree.whole(paths.RunDir).join("k3s-config"))
	return p.removeAll(ctx)
}

func (j *job) pickFromDisk(p *picker) {
	// These go before the settings that name them. Such a directory may hold its owner's files too.
	for _, kubelet := range j.kubelets {
		p.addSome(place{kubelet, "."}, func(path string) bool {
			return storage.IsNodeState(rebase(path, kubelet, kubeletBind))
		})
	}
	p.add(j.settings("k3s"), j.settings("node"))
	if j.EraseData {
		p.add(j.rancher(serverDir), j.rancher(volumesDir), j.rancher(agentAsideDir), j.rancher(shutdownSnapshot))
		for _, dir := range p.list(j.onData(asideDir)) {
			p.add(dir.join(asideRancher)) // each datastore before its identity
		}
		p.add(j.onData(asideDir))
		for _, dir := range j.volumes() {
			p.addContent(dir)
		}
	}
	if j.Uninstall {
		p.add(j.rancher(agentDir))
	} else {
		p.addContent(j.rancher(agentDir), j.rancher(imagesDir))
		p.add(j.rancher(imagesDir + "/.cache.json")) // or k3s would take the archives for imported
	}
	p.add(j.rancher(unpackedDir))
	p.addContent(j.bound(kubeletBind))
	p.addContent(j.bound(podLogsBind))
}

// restoreSettings brings back the files for k3s that came with the image, as a first boot does.
func (j *job) restoreSettings(ctx context.Context) error {
	if b := j.binds[settingsBind]; b.onDisk == j.tree.resolve(settingsBind) {
		return nil // without a bind, the boot disk has no copy of its own
	}
	return j.tree.underneath(settingsBind, func(bare *os.File) error {
		return copyTree(ctx, filepath.Join(byDescriptor(bare), "k3s"), j.tree.host(j.settings("k3s").String()))
	})
}

// forget ends the membership. Its record goes first, since that cannot be read without the key.
func (j *job) forget(ctx context.Context) error {
	var keep []place
	if !j.Uninstall {
		keep = j.lasting()
	}
	p := &picker{tree: j.tree}
	p.add(j.onData(memberFile))
	p.addContent(j.onData(paths.NodeDir), keep...)
	return p.removeAll(ctx)
}
