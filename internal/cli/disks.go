package cli

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/operator"
	"github.com/prole-image/prole-image/internal/shared/protocol"
)

// listTimeout covers the reading of large, slow disks.
const listTimeout = 15 * time.Minute

func claimCommand(ui *ui) *cobra.Command {
	cmd := &cobra.Command{
		Use: "claim NODE DISK",
		Long: `Erase a disk of a waiting machine, and make it that node's data disk.

With --all in place of NODE and DISK, it takes the disk of every waiting machine
that has just one, after one question that lists them. A stick is taken only
if you name it.

With --move, it drains a node, copies its data from its present disk to DISK, and
compares it. The old disk is not erased, and is no longer chosen.`,
		Example: `  prole-image claim --all
  prole-image claim prole-1a2b3c4d sda
  prole-image claim pi3 sdb --move`,
	}
	all := cmd.Flags().Bool("all", false, "claim the one disk of every waiting machine")
	yes := cmd.Flags().BoolP("yes", "y", false, "erase without asking")
	move := cmd.Flags().Bool("move", false, "bring the node's data along from its present disk")
	how := rollingFlags(cmd, ui, time.Hour, "how long the node may take to return after --move")
	cmd.Args = func(cmd *cobra.Command, args []string) error {
		switch {
		case *all && *move:
			return errors.New("--move needs NODE and DISK, and not --all")
		case !*move && (how.Force || cmd.Flags().Changed("timeout")):
			return errors.New("--force and --timeout are for --move")
		case *all:
			return takes()(cmd, args)
		}
		return takes("NODE", "DISK")(cmd, args)
	}
	return operates(cmd, func(ctx context.Context, op *operator.Operator, args []string) error {
		if *all {
			return claimAll(ctx, ui, op, *yes)
		}
		if *move {
			return claimAndMove(ctx, ui, op, args[0], args[1], *yes, *how)
		}
		machine, disk, err := chooseDisk(ctx, ui, op, protocol.ListDisks, args[0], args[1], "cannot be claimed")
		if err != nil {
			return err
		}
		if disk.Caution != "" {
			ui.warn(disk.Caution)
		}
		if err := ui.consent(ctx, *yes, "Erase it?"); err != nil {
			return err
		}
		if err := op.Claim(ctx, machine, disk); err != nil {
			return err
		}
		fmt.Fprintf(ui.stdout, "%s is now the data disk of %s.\n", args[1], args[0])
		ui.next("the node goes on by itself; follow it with `prole-image status --watch`")
		return nil
	})
}

// claimAll fails if it leaves any machine waiting, after it has seen to all the others.
func claimAll(ctx context.Context, ui *ui, op *operator.Operator, yes bool) error {
	listing, cancel := context.WithTimeout(ctx, listTimeout)
	defer cancel()
	waiting, err := op.Candidates(listing)
	if err != nil {
		return err
	}
	if len(waiting) == 0 {
		return hint.With(errors.New("no machine waits for a claim"),
			"see what they do wait for with `prole-image status`")
	}
	var lines []string
	for _, c := range waiting {
		name := c.Machine.Hello.Name
		if c.Err != nil {
			ui.tell(fmt.Sprintf("%s is left out: %v.", name, c.Err))
			continue
		}
		lines = append(lines, fmt.Sprintf("%s (%s): %s", name, c.Machine.Addr.Addr(), describeDisk(c.Disk)))
	}
	if len(lines) > 0 {
		ui.say("This erases all of these disks:\n  %s", strings.Join(lines, "\n  "))
		if err := ui.consent(ctx, yes, "Erase them?"); err != nil {
			return err
		}
	}
	var left []string
	for i, err := range op.ClaimAll(ctx, waiting) {
		c := waiting[i]
		name := c.Machine.Hello.Name
		if c.Err != nil {
			left = append(left, name)
		} else if err != nil {
			ui.tell(fmt.Sprintf("%s: %v", name, err))
			left = append(left, name)
		} else {
			fmt.Fprintf(ui.stdout, "%s is now the data disk of %s.\n", c.Disk.Name, name)
		}
	}
	if len(left) > 0 {
		return hint.With(fmt.Errorf("no disk was claimed on %s", strings.Join(left, ", ")),
			"see the disks with `prole-image status`, and name one with `prole-image claim NODE DISK`")
	}
	ui.next("the nodes go on by themselves; follow them with `prole-image status --watch`")
	return nil
}

// chooseDisk finds a machine's disk, and says that it will be erased. cannot begins a refusal.
func chooseDisk(ctx context.Context, ui *ui, op *operator.Operator,
	list protocol.Endpoint[protocol.None, []protocol.Disk], node, name, cannot string,
) (machine protocol.Peer, disk protocol.Disk, err error) {
	machine, err = op.MachineToErase(ctx, node)
	if err != nil {
		return machine, disk, err
	}
	disks, err := list.CallWithin(ctx, listTimeout, op.Credential, machine, protocol.None{})
	if err != nil {
		return machine, disk, fmt.Errorf("list the disks of %s: %w", node, err)
	}
	i := slices.IndexFunc(disks, func(d protocol.Disk) bool {
		return name == d.Name || name == "/dev/"+d.Name || name == d.Path
	})
	// Disks may have other names after a reboot.
	all := "its disks are:"
	for _, d := range disks {
		all += "\n  " + describeDisk(d)
	}
	if i < 0 {
		return machine, disk, hint.With(fmt.Errorf("%s has no disk %s", node, name), "%s", all)
	}
	disk = disks[i]
	if disk.Refusal != "" {
		return machine, disk, hint.With(fmt.Errorf("%s %s: %s", disk.Name, cannot, disk.Refusal),
			"name another disk; %s", all)
	}
	ui.say("This erases all of this disk of %s (%s):\n  %s", machine.Hello.Name, machine.Addr.Addr(),
		describeDisk(disk))
	return machine, disk, nil
}

func describeDisk(d protocol.Disk) string {
	return fmt.Sprintf("%s, %s, %s: %s", d.Name, size(d.Size), strings.TrimSpace(d.Model+" "+d.Serial), d.Contents)
}

func installCommand(ui *ui) *cobra.Command {
	cmd := &cobra.Command{
		Use: "install NODE DISK",
		Long: `Erase a machine's internal disk, and move its system there from the stick or SD card.

It stays the same node. If DISK is its data disk, the data waits on the stick
meanwhile, and comes along. Afterwards it boots with or without the stick.`,
		Example: "  prole-image install prole-1a2b3c4d nvme0n1",
	}
	yes := cmd.Flags().BoolP("yes", "y", false, "erase without asking")
	how := rollingFlags(cmd, ui, time.Hour, "how long the copy may take, and then the reboot")
	return operates(cmd, func(ctx context.Context, op *operator.Operator, args []string) error {
		machine, disk, err := chooseDisk(ctx, ui, op, protocol.ListTargets, args[0], args[1], "cannot take the system")
		if err != nil {
			return err
		}
		ui.say("The node is drained, and keeps its data. Its old boot disk will no longer start a system of its own.")
		if err := ui.consent(ctx, *yes, "Erase it, and install?"); err != nil {
			return err
		}
		if err := op.Install(ctx, machine, disk, *how); err != nil {
			return err
		}
		fmt.Fprintf(ui.stdout, "%s now runs from %s.\n", args[0], args[1])
		ui.next("take the stick out when you like. It still holds the node's secrets: erase it before you pass it on")
		return nil
	})
}
