package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/prole-image/prole-image/internal/image/flash"
	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/lib/text"
	"github.com/prole-image/prole-image/internal/shared/config"
)

type flashFlags struct {
	yes, eraseData, noVerify bool
	// names are empty, or one for each device.
	names []string
}

func flashCommand(ui *ui) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "flash [IMAGE [DEVICE...]]",
		Short: "Write an image to boot disks, or list the removable disks",
		Long: `Write an image to SD cards or other disks, and read it back to verify it.

With no DEVICE, flash lists the removable disks. A DEVICE is a whole disk, or a
regular file that exists. flash shows what it will erase, and asks first. It
refuses the system disk, a disk in use, a partition and a node's data disk.`,
		Example: `  prole-image flash
  sudo prole-image flash prole-rpi4.img /dev/sdb
  sudo prole-image flash prole-rpi4.img /dev/sdb --name pi3
  sudo prole-image flash agent.img.zst /dev/sdb /dev/sdc /dev/sdd --yes`,
		Args:              cobra.ArbitraryArgs,
		ValidArgsFunction: completeFlash,
	}
	var f flashFlags
	cmd.Flags().BoolVarP(&f.yes, "yes", "y", false, "erase without asking")
	cmd.Flags().BoolVar(&f.eraseData, "erase-data", false, "allow erasing a disk that may hold a node's data")
	cmd.Flags().BoolVar(&f.noVerify, "no-verify", false, "do not read back what was written")
	cmd.Flags().StringSliceVar(&f.names, "name", nil,
		"the `NAME` of the machine that boots the disk; one for each DEVICE")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if len(args) < 2 {
			return offerDisks(cmd.Context(), ui, args)
		}
		if cmd.Flags().Changed("name") {
			if err := checkNames(f.names, len(args)-1); err != nil {
				return err
			}
		}
		return flashImage(cmd.Context(), ui, args[0], args[1:], f)
	}
	return cmd
}

func checkNames(names []string, devices int) error {
	if len(names) != devices {
		return badUsage(fmt.Errorf("--name needs one name for each DEVICE, and has %d for %d", len(names), devices),
			"give them in the order of the devices, such as --name pi3,pi4")
	}
	for i, name := range names {
		if err := config.CheckName(name); err != nil {
			return hint.Usage(fmt.Errorf("--name: %w", err))
		}
		if slices.Contains(names[:i], name) {
			return badUsage(fmt.Errorf("--name has %s twice", name), "give each machine its own")
		}
	}
	return nil
}

func flashImage(ctx context.Context, ui *ui, path string, devices []string, f flashFlags) error {
	image, err := flash.OpenImage(ctx, path, ui.progress)
	if err != nil {
		return err
	}
	defer image.Close()
	if f.names != nil {
		if err := image.CheckNameable(); err != nil {
			return err
		}
	}
	targets, refusals := flash.OpenTargets(ctx, image, devices, f.eraseData)
	if len(devices) == 1 && refusals != nil {
		return refusals[0]
	}
	if refusals != nil {
		for _, refusal := range refusals {
			ui.fail(refusal)
		}
		return hint.With(errors.New("nothing was changed"), "deal with what was refused, or leave it out")
	}
	closeAll := func() {
		for _, t := range targets {
			if err := t.Close(); err != nil {
				ui.warn(fmt.Sprintf("close %s: %v", t.Path, err))
			}
		}
	}
	defer closeAll()
	for i, name := range f.names {
		targets[i].Name = name
	}

	showErasure(ui, image, targets)
	question := "Erase it?"
	if len(targets) > 1 {
		question = fmt.Sprintf("Erase all %d?", len(targets))
	}
	if err := ui.consent(ctx, f.yes, question); err != nil {
		return err
	}
	bars := newFlashBars(ui, devices, image.Used)
	errs := flash.Write(ctx, image, targets, flash.Options{SkipVerify: f.noVerify, Progress: bars.update})
	bars.wait()
	closeAll() // whoever reads that a disk is written will pull it
	return reportFlash(ui, devices, errs, f)
}

func showErasure(ui *ui, image *flash.Image, targets []*flash.Target) {
	ui.say("Writing %s (%s in use of %s) erases all of:", oneLine(image.Path), size(image.Used), size(image.Size))
	for _, t := range targets {
		ui.say("  %s: %s, %s%s", oneLine(t.Path), oneLine(cmp.Or(t.Model, "unknown model")), size(t.Size),
			forMachine(t.Name))
		for _, v := range t.Volumes {
			line := fmt.Sprintf("partition %d: %s, %s", v.Number, size(v.Size), v.Type)
			if v.Number == 0 {
				line = "the whole disk: " + v.Type
			}
			if v.Label != "" {
				line += fmt.Sprintf(" labelled %q", v.Label)
			}
			ui.say("    %s", line)
		}
		if len(t.Volumes) == 0 {
			ui.say("    no partition or filesystem was recognised")
		}
	}
	for _, t := range targets {
		if t.Fixed {
			ui.warn(t.Path + " is built into this computer, and is not an SD card or a USB disk")
		}
		if i := slices.IndexFunc(t.Volumes, func(v flash.Volume) bool { return v.Node != flash.NoNode }); i >= 0 {
			ui.warn(t.Path + " " + t.Volumes[i].Node.Warning())
		}
	}
}

func forMachine(name string) string {
	if name == "" {
		return ""
	}
	return ", for " + name
}

func reportFlash(ui *ui, devices []string, errs []error, f flashFlags) error {
	result := "written and verified"
	if f.noVerify {
		result = "written, and not verified"
	}
	var failed []string
	for i, err := range errs {
		switch {
		case err == nil && f.names != nil:
			fmt.Fprintf(ui.stdout, "%s: %s%s\n", oneLine(devices[i]), result, forMachine(f.names[i]))
			continue
		case err == nil:
			fmt.Fprintf(ui.stdout, "%s: %s\n", oneLine(devices[i]), result)
			continue
		case errors.Is(err, context.Canceled):
			ui.warn(devices[i] + " was not finished; flash it again before you use it")
		case len(errs) == 1:
			return err
		default:
			ui.fail(err)
		}
		failed = append(failed, devices[i])
	}
	if failed != nil {
		return hint.With(fmt.Errorf("%d of %d failed", len(failed), len(errs)), "flash again, or replace: %s",
			strings.Join(failed, " "))
	}
	ui.next("power the machines on, and follow them with `prole-image status --watch`")
	return nil
}

// oneLine is for what a disk says of itself, which could otherwise forge a line of the question.
func oneLine(s string) string {
	return strings.NewReplacer("\n", " ", "\t", " ").Replace(text.PrintableLines(s))
}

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
