// Package units holds every systemd unit, drop-in and preset that runs a node.
package units

import (
	"bytes"
	"embed"
	"io/fs"
	"net/netip"
	"strings"
	"text/template"
	"time"

	"github.com/prole-image/prole-image/internal/shared/paths"
	"github.com/prole-image/prole-image/internal/shared/plan"
)

// The units of k3s, under the names that its installer gives them.
const (
	K3sServer = "k3s.service"
	K3sAgent  = "k3s-agent.service"
)

// Firstboot is the unit of the node's resident program.
const Firstboot = "prole-firstboot.service"

// Drain is the unit that drains the node at shutdown.
const Drain = "prole-drain.service"

// Undo is the unit that takes back a change which is not confirmed in time.
const Undo = "prole-undo.service"

// Update is the unit in which apt and dpkg update the system.
const Update = "prole-update.service"

// HostKeys is the unit that makes missing SSH host keys.
const HostKeys = "prole-hostkeys.service"

const dir = "/etc/systemd/system/"

var enabled = []string{Firstboot, Drain, HostKeys, Undo}

//go:embed system journal *.tmpl
var files embed.FS

// stopTimeout bounds the drain's unit. The drain has drainTimeout, and then each of three groups of containers has as
// much; the margin is for starting containerd and for syncs.
func stopTimeout(drainTimeout time.Duration) time.Duration { return 3*drainTimeout + 4*time.Minute }

// Changes installs every unit but Tailscale's, and enables those that start at boot.
func Changes(drainTimeout time.Duration) []plan.Change {
	var changes []plan.Change
	add := func(name, source string, data any) { changes = append(changes, render(name, source, data)) }

	_ = fs.WalkDir(files, "system", func(path string, d fs.DirEntry, _ error) error {
		if !d.IsDir() {
			add(strings.TrimPrefix(path, "system/"), path,
				struct{ DrainStopSeconds int }{int(stopTimeout(drainTimeout).Seconds())})
		}
		return nil
	})

	for _, bind := range paths.Binds {
		add(bind.Unit, "bind.mount.tmpl", struct {
			paths.Bind
			Marker string
		}{bind, paths.DataMarker})
	}
	changes = append(changes, K3s("")...)

	// systemd applies presets at a first boot, and a vendor's may say "disable *".
	var preset string
	for _, name := range enabled {
		preset += "enable " + name + "\n"
		changes = append(changes, plan.Symlink(dir+"multi-user.target.wants/"+name, dir+name, "start at boot"))
	}
	return append(changes,
		plan.Write("/etc/systemd/system-preset/00-prole.preset", []byte(preset), "keep our units enabled"),
		plan.Symlink("/etc/issue.d/prole.issue", paths.Banner, "the node's state at the login prompt"))
}

// K3s installs k3s's two units. An adopted k3s has its own data directory, and no binds; for any other, dataDir is "".
func K3s(dataDir string) []plan.Change {
	type k3s struct{ Command, BindUnits, DataDir string }
	return []plan.Change{
		render(K3sServer, "k3s.service.tmpl", k3s{"server", bindUnits(), dataDir}),
		render(K3sAgent, "k3s.service.tmpl", k3s{"agent", bindUnits(), dataDir}),
	}
}

func render(name, source string, data any) plan.Change {
	var out bytes.Buffer
	// The templates are compiled in, and a test renders them all.
	if err := template.Must(template.ParseFS(files, source)).Execute(&out, data); err != nil {
		panic(err)
	}
	return plan.Write(dir+name, out.Bytes(), "systemd unit")
}

func bindUnits() string {
	var names []string
	for _, bind := range paths.Binds {
		names = append(names, bind.Unit)
	}
	return strings.Join(names, " ")
}

// Tailscaled has the name of Tailscale's own unit, so that it replaces one that the base has.
const Tailscaled = "tailscaled.service"

// TailscaledFile is where Tailscale puts that unit.
const TailscaledFile = dir + Tailscaled

// Tailscale installs the unit. With noLogs, the daemon uploads no log to Tailscale's servers.
func Tailscale(noLogs bool, pods netip.Prefix) []plan.Change {
	return []plan.Change{
		render(Tailscaled, "tailscaled.service.tmpl", struct {
			Marker, BindUnits, Program, State, Socket string
			NoLogs                                    bool
			Pods                                      netip.Prefix
		}{paths.DataMarker, bindUnits(), paths.Tailscaled, paths.TailscaleState, paths.TailscaleSocket, noLogs, pods}),
		plan.Remove(dir+"multi-user.target.wants/"+Tailscaled, "the node starts Tailscale"),
	}
}
