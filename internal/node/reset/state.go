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

func (j *job) rancher(rel string) place  { return place{j.binds[rancherBind].live, rel} }
func (j *job) settings(rel string) place { return place{j.binds[settingsBind].live, rel} }

func (j *job) onData(path string) place {
	return place{j.resolve(paths.DataMount), rebase(path, paths.DataMount, ".")}
}

func (j *job) snapshots() (places []place) {
	for _, dir := range snapshotDirs {
		places = append(places, j.rancher(dir))
	}
	return places
}

// volumes lists the further directories of the data disk that hold anything.
func (j *job) volumes() (places []place) {
	for _, b := range j.moved {
		dir := place{j.binds[b.Target].live, "."}
		if found, err := j.list(dir); len(found) > 0 || err != nil {
			places = append(places, dir)
		}
	}
	return places
}

// lasting is what the node's directory has that is no part of a membership.
func (j *job) lasting() []place {
	node := j.onData(paths.NodeDir)
	return []place{node.join("k3s"), node.join("k3s.sha256"), node.join("clock")}
}

// picker gathers places, and the errors of looking for them.
type picker struct {
	*job
	places []place
	err    error
}

func (p *picker) add(places ...place) { p.places = append(p.places, places...) }

func (p *picker) addContent(dir place, except ...place) {
	found, err := p.list(dir, except...)
	p.add(found...)
	p.err = errors.Join(p.err, err)
}

// addSome picks from a directory that other software uses too.
func (p *picker) addSome(dir place, ours func(path string) bool) {
	found, err := p.list(dir)
	p.add(slices.DeleteFunc(found, func(f place) bool { return !ours(f.String()) })...)
	p.err = errors.Join(p.err, err)
}

func named(prefix string) func(string) bool {
	return func(path string) bool { return strings.HasPrefix(filepath.Base(path), prefix) }
}

// deleteState deletes all that k3s made, short of the membership.
func (j *job) deleteState(ctx context.Context) error {
	p := &picker{job: j}
	if j.hasDisk {
		p.pickFromDisk()
	}
	cni := j.whole("/var/lib/cni")
	p.add(j.whole(runDir), j.whole("/run/flannel"), cni.join("flannel"), cni.join("networks/"+cniNetwork))
	p.addSome(cni.join("results"), named(cniNetwork+"-"))
	p.addSome(j.whole("/var/log/containers"), func(path string) bool { return blockdev.Within(j.linkTarget(path), podLogsBind) })
	// This one is mounted on itself.
	if netns := j.resolve(netnsDir); !j.isLink(netns) {
		p.addSome(place{netns, "."}, named(netnsPrefix))
	}
	// With its record of the last start, the service would not start a k3s of the same config.
	p.add(j.whole(paths.RunDir).join("k3s-config"))
	if p.err != nil {
		return p.err
	}
	return j.remove(ctx, p.places...)
}

func (p *picker) pickFromDisk() {
	// These go before the settings that name them. Such a directory may hold its owner's files too.
	for _, kubelet := range p.kubelets {
		p.addSome(place{kubelet, "."}, func(path string) bool {
			return storage.IsNodeState(rebase(path, kubelet, kubeletBind))
		})
	}
	p.add(p.settings("k3s"), p.settings("node"))
	if p.EraseData {
		p.add(p.rancher(serverDir), p.rancher(volumesDir), p.rancher(agentAsideDir))
		earlier, err := p.list(p.onData(asideDir))
		p.err = errors.Join(p.err, err)
		for _, dir := range earlier {
			p.add(dir.join(asideRancher)) // each datastore before its identity
		}
		p.add(p.onData(asideDir))
		for _, dir := range p.volumes() {
			p.addContent(dir)
		}
	}
	if p.Uninstall {
		p.add(p.rancher(agentDir))
	} else {
		p.addContent(p.rancher(agentDir), p.rancher(imagesDir))
		p.add(p.rancher(imagesDir + "/.cache.json")) // or k3s would take the archives for imported
	}
	p.add(p.rancher(unpackedDir))
	p.addContent(place{p.binds[kubeletBind].live, "."})
	p.addContent(place{p.binds[podLogsBind].live, "."})
}

// restoreSettings brings back the files for k3s that came with the image, as a first boot does.
func (j *job) restoreSettings(ctx context.Context) error {
	if b := j.binds[settingsBind]; b.onDisk == j.resolve(settingsBind) {
		return nil // without a bind, the card has no copy of its own
	}
	return j.underneath(settingsBind, func(card *os.File) error {
		return copyTree(ctx, filepath.Join(byDescriptor(card), "k3s"), j.host(j.settings("k3s").String()))
	})
}

// forget ends the membership. Its record goes first, since that cannot be read without the key.
func (j *job) forget(ctx context.Context) error {
	var keep []place
	if !j.Uninstall {
		keep = j.lasting()
	}
	rest, err := j.list(j.onData(paths.NodeDir), keep...)
	if err != nil {
		return err
	}
	return j.remove(ctx, slices.Insert(rest, 0, j.onData(memberFile))...)
}
