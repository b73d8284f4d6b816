package cli

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/prole-image/prole-image/discovery"
	"github.com/prole-image/prole-image/internal/hint"
	"github.com/prole-image/prole-image/internal/operator"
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
		machine, err := op.Machine(ctx, args[0])
		if err != nil {
			return err
		}
		disks, err := discovery.ListDisks.Call(ctx, op.Credential, machine, discovery.None{})
		if err != nil {
			return fmt.Errorf("list the disks of %s: %w", args[0], err)
		}
		i := slices.IndexFunc(disks, func(d discovery.Disk) bool {
			return slices.Contains([]string{d.Name, "/dev/" + d.Name, d.Path}, args[1])
		})
		if i < 0 {
			list := []string{"its disks are:"}
			for _, d := range disks {
				list = append(list, describeDisk(d))
			}
			return hint.With(fmt.Errorf("%s has no disk %s", args[0], args[1]), "%s", strings.Join(list, "\n  "))
		}
		disk := disks[i]
		if disk.Refusal != "" {
			return hint.With(fmt.Errorf("%s cannot be claimed: %s", disk.Name, disk.Refusal), "name another disk")
		}
		ui.say("This erases all of this disk of %s (%s):\n  %s", discovery.Printable(machine.Hello.Name), machine.Addr.Addr(), describeDisk(disk))
		if err := ui.consent(ctx, *yes, "Erase it?"); err != nil {
			return err
		}
		ctx, cancel := context.WithTimeout(ctx, claimTimeout)
		defer cancel()
		if _, err := discovery.ClaimDisk.Call(ctx, op.Credential, machine, discovery.Claim{Disk: disk.Name, Fingerprint: disk.Fingerprint}); err != nil {
			return fmt.Errorf("claim %s: %w", disk.Name, err)
		}
		fmt.Fprintf(ui.stdout, "%s is now the data disk of %s.\n", args[1], args[0])
		ui.next("the node goes on by itself; follow it with `prole-image status --watch`")
		return nil
	})
}

func describeDisk(d discovery.Disk) string {
	return discovery.Printable(fmt.Sprintf("%s, %s, %s: %s", d.Name, size(d.Size), strings.TrimSpace(d.Model+" "+d.Serial), d.Contents))
}
