package cli

import (
	"cmp"
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"github.com/prole-image/prole-image/imagebuild"
	"github.com/prole-image/prole-image/internal/lib/text"
)

func inspectCommand(ui *ui) *cobra.Command {
	cmd := &cobra.Command{
		Use: "inspect IMAGE",
		Long: `Show what an image holds, and no secret.
It may be a base or a built image: raw, xz, gz, zst, zip or qcow2.`,
		Example: `  prole-image inspect prole-rpi4.img
  prole-image inspect --json agent.img.zst`,
	}
	asJSON := cmd.Flags().Bool("json", false, "print JSON")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		report, err := imagebuild.Inspect(cmd.Context(), args[0], ui.progress)
		switch {
		case err != nil && !exists(args[0]):
			return badUsage(err, "check the path")
		case err != nil:
			return err
		case *asJSON:
			return printJSON(ui.stdout, report)
		}
		return printReport(ui, report)
	}
	return cmd
}

func printReport(ui *ui, r *imagebuild.Report) error {
	table := ui.table()
	// row prints one value to a line, and nothing for an empty one.
	row := func(label string, values ...string) {
		for _, value := range values {
			if value != "" {
				fmt.Fprintf(table, "%s\t%s\n", label, text.PrintableLines(value))
				label = ""
			}
		}
	}
	row("System", fmt.Sprintf("%s, %s", cmp.Or(r.System, "unnamed"), r.Arch))
	row("Network", r.NetworkManager)
	row("Table", r.Table)
	for _, p := range r.Partitions {
		about := fmt.Sprintf("%s, %s", size(p.Size), cmp.Or(p.Type, "no filesystem"))
		if p.Mount != "" {
			about += fmt.Sprintf(" at %s, %s free", p.Mount, size(p.Free))
		}
		row(fmt.Sprintf("Partition %d", p.Number), about)
	}
	n := r.Node
	if n == nil {
		row("Node", "none: prole-image did not build this image")
		return table.Flush()
	}
	row("Cluster", fmt.Sprintf("%s (servers: %d, join: %s)", n.Cluster, n.Servers, n.Join))
	row("Cluster ID", n.ClusterID)
	row("Cluster key", fmt.Sprintf("%s, generation %d", n.ClusterKey, n.Generation))
	row("Board", n.Board)
	row("Role", string(n.Role))
	row("Epoch", n.Epoch.Format(time.RFC3339))
	k3s := cmp.Or(n.K3sVersion, "a local binary")
	if n.K3sAtBoot {
		k3s += ", downloaded at boot"
	}
	row("k3s", k3s)
	row("k3s SHA-256", n.K3sSHA256)
	row("User", n.User)
	row("SSH keys", n.SSHKeys...)
	row("Wi-Fi", n.WiFi)
	row("Kernel args", n.KernelArgs...)
	row("Data disk", n.DataDisk)
	row("Mounts", n.Mounts...)
	row("Packages", n.Packages...)
	row("Nodes", n.Nodes...)
	var addons []string
	for _, a := range n.Addons {
		if a.Secrets {
			a.Name += ", with secrets"
		}
		addons = append(addons, a.Name)
	}
	row("Add-ons", addons...)
	row("Files", n.Files...)
	return table.Flush()
}
