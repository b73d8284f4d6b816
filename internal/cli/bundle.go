package cli

import (
	"context"
	"fmt"
	"path/filepath"

	"github.com/spf13/cobra"

	"github.com/prole-image/prole-image/imagebuild"
	"github.com/prole-image/prole-image/internal/provision/bundle"
)

func bundleCommand(ui *ui) *cobra.Command {
	cmd := &cobra.Command{
		Use: "bundle --board BOARD",
		Long: `Write the file that makes a running machine a node, or adopts its k3s.

It holds what an image does but the base, with the same secrets. It is for a
machine that runs Debian, Ubuntu or Raspberry Pi OS, and is not to be flashed.`,
		Example: `  prole-image bundle --board x86
  prole-image bundle --board rpi3 --arch arm --role agent`,
	}
	var o imagebuild.Options
	arch := cmd.Flags().String("arch", "",
		"the `ARCH` of the machine's programs: amd64, arm64 or arm (default: the board's)")
	cmd.Flags().StringVarP(&o.Output, "output", "o", "", "the `FILE` to write (default prole-BOARD[-ROLE].tar.gz)")
	return builds(ui, cmd, &o, ".tar.gz", func(ctx context.Context) error {
		result, err := imagebuild.Bundle(ctx, o, *arch)
		if err != nil {
			return err
		}
		ui.warn(result.Warnings...)
		fmt.Fprintln(ui.stdout, o.Output)
		ui.next("copy it to the machine, and there run:\n  tar xzf %[1]s %[2]s\n  sudo ./%[2]s install %[1]s --dry-run",
			filepath.Base(o.Output), bundle.Program)
		return nil
	})
}
