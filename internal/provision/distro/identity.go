package distro

import (
	"errors"
	"fmt"
	"io/fs"
	"strings"

	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/provision/draft"
	"github.com/prole-image/prole-image/internal/shared/paths"
	"github.com/prole-image/prole-image/internal/shared/plan"
)

const (
	machineID     = "/etc/machine-id"
	dbusMachineID = "/var/lib/dbus/machine-id"
	// firstBootID in machineID makes systemd treat the next boot as the first.
	firstBootID = "uninitialized"
)

// ForgetMachineID has each machine make its own.
func ForgetMachineID(tree plan.Tree) []plan.Change {
	const why = "each machine makes its own"
	var changes []plan.Change
	if hasMachineID(tree) {
		// An empty file gets a new ID without the presets of a first boot, which
		// would enable whatever the owner had disabled. But Raspberry Pi OS grows
		// root only in a first boot.
		var id []byte
		if draft.Exists(tree, wantLink("sysinit.target", "rpi-resize.service")) {
			id = []byte(firstBootID + "\n")
		}
		c := plan.Write(machineID, id, why)
		c.Mode = 0o444
		changes = append(changes, c)
	}
	// systemd takes the ID back from D-Bus's copy.
	if info, err := tree.Lstat(draft.Name(dbusMachineID)); err == nil && info.Mode().IsRegular() {
		changes = append(changes, plan.Symlink(dbusMachineID, machineID, why))
	}
	return changes
}

func hasMachineID(tree plan.Tree) bool {
	data, _ := tree.ReadFile(draft.Name(machineID))
	id := strings.TrimSpace(string(data))
	return id != "" && id != firstBootID
}

// RefuseNode fails for a base that has run as a node. Every machine flashed from it
// would claim to be that node, and its keys are not ours to delete.
func RefuseNode(tree plan.Tree) error {
	found, err := nodeState(tree)
	if err != nil || found == "" {
		return err
	}
	return hint.With(fmt.Errorf("the base has been booted as a cluster node: it holds %s", found),
		"build from the vendor's image, or from an image that has never been booted")
}

// nodeFiles match what k3s and its like keep of one node. Manifests, templates and image archives are for all.
var nodeFiles = strings.Fields(`etc/rancher/node/password etc/rancher/*/k3s.yaml etc/rancher/*/rke2.yaml
	var/lib/rancher/*/server/*token var/lib/rancher/*/server/db
	var/lib/rancher/*/server/tls/* var/lib/rancher/*/server/cred/*
	var/lib/rancher/*/agent/*.key var/lib/rancher/*/agent/*.crt var/lib/rancher/*/agent/*.kubeconfig
	var/lib/rancher/*/agent/etc/*load-balancer.json var/lib/rancher/*/agent/containerd/* var/lib/rancher/*/storage/*
	var/lib/kubelet/pki/* var/lib/kubelet/pods/* etc/kubernetes/*.conf etc/kubernetes/pki/* var/lib/etcd/member
	var/lib/k0s/pki/* var/snap/microk8s/*/credentials/* var/lib/longhorn/longhorn-disk.cfg
	var/lib/longhorn/replicas/* var/lib/rook/*/* var/openebs/*/* var/local/openebs/*/*`)

func nodeState(tree plan.Tree) (found string, err error) {
	for _, pattern := range nodeFiles {
		if files := draft.Glob(tree, pattern); files != nil {
			return files[0], nil
		}
	}
	if draft.Exists(tree, paths.Manifest) && hasMachineID(tree) {
		return "a node manifest and a machine ID", nil
	}
	err = fs.WalkDir(tree, draft.Name(paths.BootDiskDir), func(name string, entry fs.DirEntry, err error) error {
		if err == nil && !entry.IsDir() {
			found = "/" + name
			return fs.SkipAll
		}
		return err
	})
	if errors.Is(err, fs.ErrNotExist) {
		err = nil
	}
	return found, err
}
