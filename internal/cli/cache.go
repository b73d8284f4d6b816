package cli

import (
	"errors"
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"github.com/prole-image/prole-image/internal/lib/download"
	"github.com/prole-image/prole-image/internal/lib/text"
)

func cacheCommand(ui *ui) *cobra.Command {
	list := &cobra.Command{Use: "list", Short: "List what the cache holds", Example: "  prole-image cache list"}
	list.RunE = withCache(func(cache *download.Cache) error {
		items, err := cache.List()
		if err != nil {
			return err
		}
		total, err := printItems(ui, items)
		ui.say("%s in %s", size(total), cache.Dir())
		return err
	})

	prune := &cobra.Command{
		Use:   "prune",
		Short: "Remove what no running build is using",
		Example: `  prole-image cache prune
  prole-image cache prune --older-than 30`,
	}
	days := prune.Flags().Uint16("older-than", 0, "remove only what has not been used for this many `DAYS`")
	prune.RunE = withCache(func(cache *download.Cache) error {
		removed, busy, err := cache.Prune(time.Duration(*days) * 24 * time.Hour)
		total, printErr := printItems(ui, removed)
		for _, item := range busy {
			ui.warn(item.Label + " is in use, and stays")
		}
		ui.say("Freed %s in %s", size(total), cache.Dir())
		return errors.Join(err, printErr)
	})

	cmd := &cobra.Command{
		Use:   "cache",
		Short: "List or remove cached downloads and unpacked bases",
		Long:  "List or remove cached downloads and unpacked bases. XDG_CACHE_HOME moves the cache.",
		Example: `  prole-image cache list
  prole-image cache prune --older-than 30`,
		RunE: func(cmd *cobra.Command, _ []string) error { return cmd.Help() },
	}
	cmd.AddCommand(list, prune)
	return cmd
}

func withCache(f func(*download.Cache) error) func(*cobra.Command, []string) error {
	return func(*cobra.Command, []string) error {
		cache, err := download.OpenCache("")
		if err != nil {
			return err
		}
		defer cache.Close()
		return f(cache)
	}
}

func printItems(ui *ui, items []download.Item) (total int64, err error) {
	table := ui.table()
	for i, item := range items {
		if i == 0 {
			fmt.Fprintln(table, "KIND\tSIZE\tLAST USED\tWHAT")
		}
		if item.Partial {
			item.Label += " (unfinished)"
		}
		fmt.Fprintf(table, "%s\t%s\t%s\t%s\n", item.Kind, size(item.Size), item.Used.Format(time.DateOnly),
			text.PrintableLines(item.Label))
		total += item.Size
	}
	return total, table.Flush()
}
