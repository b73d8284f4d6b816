package imagebuild

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"strings"
	"time"

	"golang.org/x/crypto/ssh"

	"github.com/prole-image/prole-image/internal/image/base"
	"github.com/prole-image/prole-image/internal/image/disk"
	"github.com/prole-image/prole-image/internal/lib/download"
	"github.com/prole-image/prole-image/internal/provision/account"
	"github.com/prole-image/prole-image/internal/provision/distro"
	"github.com/prole-image/prole-image/internal/provision/draft"
	"github.com/prole-image/prole-image/internal/provision/netconf"
	"github.com/prole-image/prole-image/internal/provision/record"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/manifest"
	"github.com/prole-image/prole-image/internal/shared/paths"
	"github.com/prole-image/prole-image/internal/shared/plan"
	"github.com/prole-image/prole-image/internal/shared/trust"
)

// Report says what an image holds. It is filled field by field, never from a
// whole section of the manifest, so that a new secret cannot slip into it.
type Report struct {
	System         string      `json:"system"`
	Arch           string      `json:"arch"`
	NetworkManager string      `json:"network_manager"`
	Table          string      `json:"partition_table"`
	Partitions     []Partition `json:"partitions"`
	// Node is nil for an image that prole-image did not build.
	Node *NodeReport `json:"node"`
}

// Partition is one partition of an image. Sizes are in bytes.
type Partition struct {
	Number int    `json:"number"`
	Type   string `json:"type"`
	Label  string `json:"label"`
	Mount  string `json:"mount"`
	Offset int64  `json:"offset"`
	Size   int64  `json:"size"`
	Free   int64  `json:"free"`
}

// NodeReport says what kind of node an image boots into.
type NodeReport struct {
	Cluster   string            `json:"cluster"`
	ClusterID string            `json:"cluster_id,omitempty"`
	Board     string            `json:"board"`
	Role      config.Role       `json:"role"`
	Servers   int               `json:"servers"`
	Join      config.JoinPolicy `json:"join"`
	Epoch     time.Time         `json:"epoch"`
	// ClusterKey is the fingerprint of the key that the image's credential stems from.
	ClusterKey string `json:"cluster_key"`
	Generation int    `json:"generation"`
	// K3sVersion is empty for a local binary.
	K3sVersion string `json:"k3s_version,omitempty"`
	K3sSHA256  string `json:"k3s_sha256,omitempty"`
	K3sAtBoot  bool   `json:"k3s_at_boot"`
	User       string `json:"user"`
	// SSHKeys are fingerprints, each with its key's comment.
	SSHKeys    []string `json:"ssh_keys,omitempty"`
	WiFi       string   `json:"wifi_ssid,omitempty"`
	KernelArgs []string `json:"kernel_args"`
	DataDisk   string   `json:"data_disk"`
	Mounts     []string `json:"mounts,omitempty"`
	Packages   []string `json:"packages,omitempty"`
	// Tailscale is nil for an image without it.
	Tailscale *TailscaleReport `json:"tailscale,omitempty"`
	// Nodes are the machines that have settings of their own.
	Nodes  []string      `json:"nodes,omitempty"`
	Addons []AddonReport `json:"addons,omitempty"`
	// Files are those that the build wrote.
	Files []string `json:"files"`
}

// Inspect reads an image in any format that a base may have. Of a compressed one that
// a build wrote, it decodes and checks only what it needs. Progress may be nil.
func Inspect(ctx context.Context, path string, progress download.Progress) (*Report, error) {
	b, err := base.Open(path, nil)
	if err != nil {
		return nil, err
	}
	defer b.Close()
	b.Progress = progress
	view, err := b.View(ctx)
	if err != nil {
		return nil, err
	}
	r := &Report{}
	if err := disk.Read(view, r.fill); err != nil {
		return nil, fmt.Errorf("read image %s: %w", path, err)
	}
	return r, nil
}

func (r *Report) fill(image *disk.Image) (err error) {
	tree := image.Tree()
	r.System, r.NetworkManager, r.Table = distro.Name(tree), string(netconf.Detect(tree)), image.Table()
	for _, p := range image.Partitions() {
		r.Partitions = append(r.Partitions, Partition{p.Number, p.Type, p.Label, p.Mount, p.Offset, p.Size, p.Free})
	}
	r.Arch, err = image.Arch()
	if err == nil {
		r.Node, err = inspectNode(tree)
	}
	return err
}

func inspectNode(tree plan.Tree) (*NodeReport, error) {
	data, err := tree.ReadFile(draft.Name(paths.Manifest))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	if err != nil {
		return nil, err
	}
	m, err := manifest.Parse(data)
	if err != nil {
		return nil, err
	}
	data, err = tree.ReadFile(draft.Name(paths.Credential))
	if err != nil {
		return nil, err
	}
	credential, err := trust.ParseCredential(data)
	if err != nil {
		return nil, fmt.Errorf("read %s: %w", paths.Credential, err)
	}
	added, err := record.Read(tree)
	if err != nil {
		return nil, err
	}
	n := &NodeReport{
		Cluster: m.Cluster, ClusterID: m.ClusterID, Board: m.Board, Role: m.Role, Servers: m.Servers, Join: m.Join,
		Epoch: m.Epoch, ClusterKey: credential.KeyFingerprint(), Generation: credential.Generation,
		K3sVersion: m.K3s.Version, K3sSHA256: m.K3s.SHA256, K3sAtBoot: m.K3s.AtBoot,
		User: m.User, SSHKeys: sshFingerprints(tree, m.User),
		KernelArgs: m.Boot.KernelArgs, DataDisk: m.Storage.Data, Packages: m.Packages, Files: added.Paths(),
	}
	if t := m.Tailscale; t != nil {
		n.Tailscale = &TailscaleReport{Version: t.Version, ControlURL: t.ControlURL}
	}
	n.Addons, err = inspectAddons(tree)
	if err != nil {
		return nil, err
	}
	var networks []string
	for _, network := range m.WiFi {
		networks = append(networks, network.SSID)
	}
	n.WiFi = strings.Join(networks, ", ")
	for _, mount := range m.Storage.Mounts {
		n.Mounts = append(n.Mounts, mount.Path)
	}
	for _, node := range m.Nodes {
		fields := strings.Fields(fmt.Sprintln(node.Match, node.Name, node.Role, node.Address))
		n.Nodes = append(n.Nodes, strings.Join(fields, " "))
	}
	return n, nil
}

// sshFingerprints lists the keys that can log in as user. One that cannot be read cannot log in either.
func sshFingerprints(tree plan.Tree, user string) []string {
	owner, err := account.Lookup(tree, user)
	if err != nil {
		return nil
	}
	rest, _ := tree.ReadFile(draft.Name(owner.AuthorizedKeys()))
	var keys []string
	for {
		key, comment, _, next, err := ssh.ParseAuthorizedKey(rest)
		if err != nil {
			return keys
		}
		keys, rest = append(keys, strings.TrimSpace(ssh.FingerprintSHA256(key)+" "+comment)), next
	}
}
