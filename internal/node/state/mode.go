//go:build linux

package state

import (
	"github.com/prole-image/prole-image/internal/node/livefs"
	"github.com/prole-image/prole-image/internal/shared/paths"
	"github.com/prole-image/prole-image/internal/shared/plan"
)

// Mode says whose cluster k3s is in.
type Mode int

// The modes.
const (
	// Ours is for a machine that is, or is to be, a member.
	Ours Mode = iota
	// External is for an agent of a cluster that has no node of ours for a server.
	External
	// Adopting lasts from an install over a running k3s until the machine is a member.
	Adopting
)

// AdoptionMark exists while the mode is Adopting.
const AdoptionMark = paths.NodeDir + "/adopting"

// Mode depends on the data disk.
func (n *Node) Mode() Mode {
	switch {
	case n.member != nil:
		return Ours
	case n.Manifest.Adopted() != nil && n.host.Exists(AdoptionMark):
		return Adopting
	case n.Manifest.External != nil:
		return External
	}
	return Ours
}

// EndAdoption removes the mark, if there is one.
func (n *Node) EndAdoption() error {
	if !n.host.Exists(AdoptionMark) {
		return nil
	}
	return livefs.Write(n.host.Root, plan.Remove(AdoptionMark, ""))
}
