// This file is compiled into the first release's labnode, against that release's packages.
// It gives it the commands of labnode/installed.go, and one that writes that release's boot disk.
package main

import (
	"context"
	"errors"
	"net/rpc"
	"os"

	"github.com/prole-image/prole-image/boards"
	"github.com/prole-image/prole-image/firstboot"
	"github.com/prole-image/prole-image/internal/config"
	"github.com/prole-image/prole-image/internal/firstboot/livefs"
	"github.com/prole-image/prole-image/internal/firstboot/machine"
	"github.com/prole-image/prole-image/internal/firstboot/systemd"
	"github.com/prole-image/prole-image/internal/manifest"
	"github.com/prole-image/prole-image/internal/paths"
	"github.com/prole-image/prole-image/internal/plan"
	"github.com/prole-image/prole-image/internal/project"
	"github.com/prole-image/prole-image/internal/provision"
)

func runUnit(ctx context.Context, h machine.Host, args []string) error {
	if args[0] == "provision" {
		return writeBootDisk(h.Root, args[1], config.Role(args[2]))
	}
	client, err := rpc.Dial("unix", "@labnode")
	if err != nil {
		return err
	}
	h.Services = remote{h.Services, client}
	switch args[0] {
	case "undo":
		return firstboot.Undo(ctx, h)
	case "guard":
		return firstboot.Guard(h, config.Role(args[1]))
	}
	if err := firstboot.Run(ctx, h); !errors.Is(err, firstboot.ErrRestart) {
		return err
	}
	return nil
}

type remote struct {
	machine.Services
	client *rpc.Client
}

func (r remote) Launch(_ context.Context, unit string) error {
	return r.client.Call("manager.Launch", unit, nil)
}

func (r remote) Stop(_ context.Context, unit string) error {
	return r.client.Call("manager.Stop", unit, nil)
}

func (r remote) State(_ context.Context, unit string) (state systemd.State, err error) {
	err = r.client.Call("manager.State", unit, &state)
	return state, err
}

func writeBootDisk(root, configPath string, role config.Role) error {
	p, projectErr := project.Open(configPath)
	board, boardErr := boards.Lookup("x86")
	self, selfErr := os.Executable()
	if err := errors.Join(projectErr, boardErr, selfErr); err != nil {
		return err
	}
	result, err := provision.Plan(livefs.Tree(root), provision.Spec{
		Config: p.Config, Board: board, Node: manifest.Manifest{ClusterID: p.Lock.ClusterID, Role: role, Arch: "amd64"},
		Payload: []plan.Change{
			{Op: plan.OpWrite, Path: paths.NodeBinary, Source: self, Mode: 0o755},
			plan.Write(paths.Known, manifest.Known{Revision: p.Lock.Revision}.Marshal(), ""),
		},
	})
	for _, c := range result.Changes {
		err = errors.Join(err, livefs.Write(root, c))
	}
	return err
}
