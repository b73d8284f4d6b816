//go:build linux

package firstboot

import (
	"cmp"
	"slices"

	"github.com/prole-image/prole-image/internal/node/api"
	"github.com/prole-image/prole-image/internal/shared/paths"
	"github.com/prole-image/prole-image/internal/shared/protocol"
)

// show publishes the node's state, and puts it on the console, the LED and the other places for a person.
func (n *node) show() {
	n.publish()
	n.reporter.Show(n.snapshot.Load().Status)
}

func (n *node) publish() {
	own, record, outcome, addons := n.State.Manifest, n.State.Member(), n.Loop.Outcome(), n.addons.Seen()
	storage := n.Machine.Storage()
	status := protocol.Status{
		Name: n.Machine.Name(), Role: n.Machine.Role(), ClusterID: n.Machine.ClusterID(), Key: n.State.KeyID(),
		State: outcome.State, Step: outcome.Step, BootID: n.Host.BootID(), Arch: own.Arch,
		K3sVersion: n.Binary.Version(),
		DataDisk:   n.disks.device, AllowSD: storage.AllowSD,
		Revision: n.State.Revision(), Trial: n.revisions.Status(), Undone: record.Undone, Addons: addons.Addons,
	}
	if addr := n.Uplink.Address(); addr.IsValid() {
		status.Address, status.Interface = addr.String(), n.Uplink.Link().Name
	}
	if outcome.Err != nil {
		status.Reason = new(protocol.NewProblem(outcome.Err))
	}
	warnings := []error{
		n.member.Contact.Warning(), n.State.BootDisk.Warning(), n.Clock.Warning(), n.revisions.Warning(),
		n.disks.unmoved, n.Machine.Warning(), n.firstBoot.Warning(), addons.Warning,
	}
	for _, warning := range slices.Concat(warnings, n.setup.Warnings(), n.Uplink.Warnings(), n.Warnings()) {
		if warning != nil {
			status.Warnings = append(status.Warnings, protocol.NewProblem(warning))
		}
	}
	hello := protocol.Hello{
		Name: status.Name, Machine: n.member.Election.Self(), Restored: record.Restored,
		Clock: n.Clock.Source(), FreeSlots: n.API.FreeSlots(),
	}
	if n.State.IsServer() {
		hello.Trust = n.State.TrustDigest()
	}
	client, ownNode := n.API.Own()
	n.snapshot.Store(&api.Snapshot{
		Status: status, Hello: hello, Credential: n.State.Credential(), Trust: n.State.Trust(),
		Disks: n.Machine.Disks(), Admit: n.API.Admit(), Probed: n.API.Probed(), VIP: addons.VIP,
		ServerKeys: record.Slots.Keys(), Servers: record.Slots.Names(), Recovering: record.Recovering != nil,
		Findings: n.findings(), Client: client, Node: ownNode, Wanted: n.member.Contact.Wanted(),
		Versions: protocol.Versions{K3s: status.K3sVersion, Revision: status.Revision, Applied: record.Applied.Number},
		DataDir:  n.dataDir(), Mounts: storage.Mounts, BackedUpByHand: own.BackedUpByHand(), User: own.User,
	})
}

// dataDir is empty until the data disk has passed the guard.
func (n *node) dataDir() string {
	if !n.State.Ready() {
		return ""
	}
	return cmp.Or(n.Files.DataDir, paths.DataMount)
}

// findings has a line for each owner that adds to `health`. Each answers from memory, and reads no file.
func (n *node) findings() (all []protocol.Finding) {
	all = append(all, n.Backups.Findings()...)
	all = append(all, n.disks.boots.Findings()...)
	all = append(all, n.Clock.Findings()...)
	all = append(all, n.updates.Findings()...)
	return all
}
