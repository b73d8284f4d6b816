package cli

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/prole-image/prole-image/internal/image/flash"
)

// offerDisks lists the removable disks. With an image named that is bad usage,
// so that a script whose variable is empty does not take it for success.
func offerDisks(ctx context.Context, ui *ui, args []string) error {
	disks, err := flash.Removable(ctx)
	if err != nil {
		return err
	}
	if err := printDisks(ui, disks); err != nil {
		return err
	}
	next := "sudo prole-image flash IMAGE DEVICE"
	if len(disks) == 0 {
		next = "plug an SD card or a USB disk in, and run this again"
	}
	if len(args) > 0 {
		return badUsage(errors.New("nothing was written, as flash needs a DEVICE after the IMAGE"), "%s", next)
	}
	ui.next("%s", next)
	return nil
}

func printDisks(ui *ui, disks []flash.Disk) error {
	if len(disks) == 0 {
		ui.say("There is no removable disk.")
		return nil
	}
	table := ui.table()
	fmt.Fprintln(table, "DEVICE\tSIZE\tMODEL\tLABELS")
	for _, d := range disks {
		labels := strings.Join(d.Labels, ", ")
		if len(d.Mounts) > 0 {
			labels = strings.TrimSpace(labels + " (mounted)")
		}
		fmt.Fprintf(table, "%s\t%s\t%s\t%s\n", d.Path, size(d.Size), oneLine(d.Model), oneLine(labels))
	}
	return table.Flush()
}

// completeFlash offers files for the image, and then the removable disks. For anything else the shell offers files.
func completeFlash(cmd *cobra.Command, args []string, typed string) ([]cobra.Completion, cobra.ShellCompDirective) {
	var offers []cobra.Completion
	if len(args) > 0 {
		disks, _ := flash.Removable(cmd.Context()) // completion has nowhere to report to
		for _, d := range disks {
			if strings.HasPrefix(d.Path, typed) && !slices.Contains(args, d.Path) {
				offers = append(offers, cobra.CompletionWithDesc(d.Path, size(d.Size)+" "+oneLine(d.Model)))
			}
		}
	}
	return offers, cobra.ShellCompDirectiveDefault
}
