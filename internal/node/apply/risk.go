//go:build linux

package apply

import (
	"encoding/json"
	"maps"
	"reflect"
	"slices"

	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/manifest"
	"github.com/prole-image/prole-image/internal/shared/paths"
	"github.com/prole-image/prole-image/internal/shared/plan"
	"github.com/prole-image/prole-image/internal/shared/revision"
)

// liveFiles begin the paths that the running system reads again by itself, so that they act with no restart of ours.
var liveFiles = []string{
	"/etc/resolv", "/etc/host", "/etc/nsswitch.conf", "/etc/ssl/", "/etc/ld.so.",
	"/etc/network/", "/etc/NetworkManager/", "/etc/networkd-dispatcher/", "/etc/dhcp", "/etc/udev/", "/etc/cron",
	"/etc/cni/", "/var/lib/rancher/", "/var/lib/kubelet/",
	"/bin/", "/sbin/", "/lib", "/usr/bin/", "/usr/sbin/", "/usr/lib", "/usr/local/", "/opt/",
}

// quiet reports whether a change leaves alone all that runs, so that no harm can be waiting to show.
func (r *Revisions) quiet(c change) bool {
	// Even a reload of systemd counts: it sets the limits of units that run, and how this program next starts.
	if len(c.Restarts)+len(c.journal.Commands) > 0 || c.MayStopK3s() || c.touchesUnder(liveFiles...) {
		return false
	}
	i := slices.IndexFunc(c.writes, func(w plan.Change) bool { return w.Path == paths.Manifest })
	if i < 0 {
		return true
	}
	next, err := manifest.Parse(c.writes[i].Data)
	return err == nil && reflect.DeepEqual(r.inForce(*r.State.Manifest), r.inForce(*next))
}

// inForce takes from a manifest what is for other machines, what is only looked up when it is needed,
// and k3s's settings, for which the plan has the restart. A field that is not named here counts as a risk.
func (r *Revisions) inForce(m manifest.Manifest) manifest.Manifest {
	var none manifest.Manifest
	m.Nodes = []config.Node{r.Machine.EntryIn(&m)}
	m.User, m.SSHKeys, m.Peers, m.Join, m.Servers = none.User, none.SSHKeys, none.Peers, none.Join, none.Servers
	m.Drain, m.Backups, m.Updates, m.K3s = none.Drain, none.Backups, none.Updates, none.K3s
	return m
}

// kindOf sums up all that may make one revision work on one node and fail on another.
// It goes by where the files come from, since their content may name the machine.
func (r *Revisions) kindOf(c change, rev revision.Revision) (string, error) {
	cfg, err := rev.Open()
	if err != nil {
		return "", err
	}
	own, was := r.State.Manifest, r.Machine.Entry()
	entry := r.Machine.EntryIn(&manifest.Manifest{Nodes: cfg.Nodes, InPlace: own.InPlace})
	// What only tells machines apart counts where it changes.
	entry.Match, entry.Name, entry.Role = "", "", ""
	if entry.Address == was.Address && entry.Gateway == was.Gateway && slices.Equal(entry.DNS, was.DNS) {
		entry.Address, entry.Gateway, entry.DNS = "", "", nil
	}
	if maps.Equal(entry.Labels, was.Labels) && slices.Equal(entry.Taints, was.Taints) {
		entry.Labels, entry.Taints = nil, nil
	}
	files := slices.Clone(c.Files)
	for i, f := range files {
		if f.Path != paths.Manifest {
			files[i].Lines = nil
		}
	}
	// The revision's digest keeps a secret of the entry from being guessed by its sum.
	text, err := json.Marshal([]any{
		c.journal.Digest, own.Board, own.Arch, own.NetworkManager, own.InPlace != nil, r.Host.Read("/etc/os-release"),
		r.Uplink.Link().Wireless, entry, files, c.Restarts, c.Reboot,
	})
	return string(revision.Sum(text)), err
}
