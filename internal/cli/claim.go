package cli

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/prole-image/prole-image/internal/hint"
	"github.com/prole-image/prole-image/internal/operator"
	"github.com/prole-image/prole-image/internal/protocol"
)

// claimTimeout covers the formatting of a large, slow disk.
const claimTimeout = 15 * time.Minute

func claimCommand(ui *ui) *cobra.Command {
	cmd := &cobra.Command{
		Use:     "claim NODE DISK",
		Short:   "Erase a disk of a waiting machine, and make it that node's data disk",
		Example: "  prole-image claim prole-1a2b3c4d sda",
		Args:    takes("NODE", "DISK"),
	}
	yes := cmd.Flags().BoolP("yes", "y", false, "erase without asking")
	return operates(cmd, func(ctx context.Context, op *operator.Operator, args []string) error {
		machine, disk, err := chooseDisk(ctx, ui, op, protocol.ListDisks, args[0], args[1], "cannot be claimed")
		if err == nil {
			err = ui.consent(ctx, *yes, "Erase it?")
		}
		if err != nil {
			return err
		}
		ctx, cancel := context.WithTimeout(ctx, claimTimeout)
		defer cancel()
		if _, err := protocol.ClaimDisk.Call(ctx, op.Credential, machine, protocol.Claim{Disk: disk.Name, Fingerprint: disk.Fingerprint}); err != nil {
			return fmt.Errorf("claim %s: %w", disk.Name, err)
		}
		fmt.Fprintf(ui.stdout, "%s is now the data disk of %s.\n", args[1], args[0])
		ui.next("the node goes on by itself; follow it with `prole-image status --watch`")
		return nil
	})
}

// chooseDisk finds a machine's disk, and says that it will be erased. cannot begins a refusal.
func chooseDisk(ctx context.Context, ui *ui, op *operator.Operator, list protocol.Endpoint[protocol.None, []protocol.Disk], node, name, cannot string,
) (machine protocol.Peer, disk protocol.Disk, err error) {
	if machine, err = op.Machine(ctx, node); err != nil {
		return machine, disk, err
	}
	ctx, cancel := context.WithTimeout(ctx, claimTimeout)
	defer cancel()
	disks, err := list.Call(ctx, op.Credential, machine, protocol.None{})
	if err != nil {
		return machine, disk, fmt.Errorf("list the disks of %s: %w", node, err)
	}
	i := slices.IndexFunc(disks, func(d protocol.Disk) bool { return slices.Contains([]string{d.Name, "/dev/" + d.Name, d.Path}, name) })
	if i < 0 {
		lines := []string{"its disks are:"}
		for _, d := range disks {
			lines = append(lines, describeDisk(d))
		}
		return machine, disk, hint.With(fmt.Errorf("%s has no disk %s", node, name), "%s", strings.Join(lines, "\n  "))
	}
	if disk = disks[i]; disk.Refusal != "" {
		return machine, disk, hint.With(fmt.Errorf("%s %s: %s", disk.Name, cannot, disk.Refusal), "name another disk")
	}
	ui.say("This erases all of this disk of %s (%s):\n  %s", protocol.Printable(machine.Hello.Name), machine.Addr.Addr(), describeDisk(disk))
	return machine, disk, nil
}

func describeDisk(d protocol.Disk) string {
	return protocol.Printable(fmt.Sprintf("%s, %s, %s: %s", d.Name, size(d.Size), strings.TrimSpace(d.Model+" "+d.Serial), d.Contents))
}
