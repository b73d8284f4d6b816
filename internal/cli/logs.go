package cli

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/lib/text"
	"github.com/prole-image/prole-image/internal/operator"
	"github.com/prole-image/prole-image/internal/shared/protocol"
)

func logsCommand(ui *ui) *cobra.Command {
	cmd := &cobra.Command{
		Use: "logs NODE",
		Long: `Show a machine's journal: its boot steps and k3s, or the kernel, or any unit.

NODE is a name or an address. The machine need not have joined.`,
		Example: `  prole-image logs prole-1a2b3c4d
  prole-image logs 192.0.2.10 -f -n 20
  prole-image logs pi3 --kernel --boot -1
  prole-image logs pi3 --unit ssh --since 2h`,
	}
	var query protocol.LogQuery
	flags := cmd.Flags()
	flags.BoolVarP(&query.Follow, "follow", "f", false, "go on with new entries, until Ctrl-C")
	flags.Uint32VarP(&query.Lines, "lines", "n", 200, "start with the last `N` entries; all with --since or --boot")
	flags.BoolVarP(&query.Kernel, "kernel", "k", false, "show the kernel's messages")
	flags.StringArrayVarP(&query.Units, "unit", "u", nil, "show this `UNIT` of systemd; may be repeated")
	since := flags.String("since", "", "leave out what is older than `TIME`: 2h, 3d, yesterday, \"2026-05-01 14:30\"")
	boot := flags.IntP("boot", "b", 0, "keep to one boot: `N` is 0 for this one, -1 for the one before")
	cmd.Args = func(cmd *cobra.Command, args []string) (err error) {
		if flags.Changed("boot") {
			query.Boot = boot
		}
		if flags.Changed("since") {
			query.Since, query.Ago, err = parseSince(*since, time.Now())
		}
		if !flags.Changed("lines") && (flags.Changed("boot") || flags.Changed("since")) {
			query.Lines = protocol.AllLines
		}
		return cmp.Or(takes("NODE")(cmd, args), err, query.Check())
	}
	return operates(cmd, func(ctx context.Context, op *operator.Operator, args []string) error {
		machine, err := op.Reach(ctx, args[0])
		if err != nil {
			return err
		}
		journal, err := query.Stream().Open(ctx, op.Credential, machine, query)
		if errors.Is(err, protocol.ErrUnknownCall) {
			return hint.With(fmt.Errorf("the release on %s has no --kernel, --unit, --since or --boot", args[0]),
				"run `prole-image apply` first")
		}
		if err == nil {
			defer journal.Close()
			lines := bufio.NewReader(journal)
			if _, err = lines.Peek(1); errors.Is(err, io.EOF) {
				ui.say("The journal of %s has no such entries.", args[0])
				return nil
			} else if err == nil {
				err = protocol.CopyLines(ui.stdout, lines)
			}
		}
		if err == nil || query.Follow && ctx.Err() != nil {
			return nil //nolint:nilerr // Ctrl-C is how following ends
		}
		next := "see with `prole-image status` whether it is up, and run this again"
		if query.EarlierBoot() {
			next = "leave out --boot to see all that it has"
		}
		return hint.With(fmt.Errorf("read the journal of %s: %s", args[0], text.Printable(err.Error())), "%s", next)
	})
}

var (
	agePart  = regexp.MustCompile(`^(\d{1,6}(?:\.\d+)?) *([a-z]+) *`)
	ageUnits = map[time.Duration]string{
		time.Second: "s sec second seconds", time.Minute: "m min minute minutes", time.Hour: "h hr hour hours",
		24 * time.Hour: "d day days", 7 * 24 * time.Hour: "w week weeks",
	}
)

// parseSince reads the common forms of journalctl: a time in the zone of now, or an age.
func parseSince(value string, now time.Time) (at time.Time, ago time.Duration, _ error) {
	date := func(t time.Time) string { return t.Format(time.DateOnly) }
	// A time of day alone is today's.
	forms := []string{value, date(now) + " " + value}
	if back, ok := map[string]int{"today": 0, "yesterday": 1}[value]; ok {
		forms = []string{date(now.AddDate(0, 0, -back))}
	}
	for _, layout := range []string{
		time.DateOnly, time.DateTime, "2006-01-02 15:04", "2006-01-02T15:04", "2006-01-02T15:04:05", time.RFC3339,
		"2006-01-02T15:04:05-0700",
	} {
		for _, form := range forms {
			if at, err := time.ParseInLocation(layout, form, now.Location()); err == nil {
				return at, 0, nil
			}
		}
	}
	const century = 100 * 365 * 24 * time.Hour
	rest := strings.TrimSuffix(strings.TrimPrefix(value, "-"), " ago")
	for rest != "" {
		part, before := agePart.FindStringSubmatch(rest), rest
		for unit, names := range ageUnits {
			if part != nil && slices.Contains(strings.Fields(names), part[2]) {
				count, _ := strconv.ParseFloat(part[1], 64) // the pattern has checked it
				ago = min(ago+time.Duration(min(count*float64(unit), float64(century))), century)
				rest = rest[len(part[0]):]
			}
		}
		if rest == before {
			break
		}
	}
	if rest != "" || ago == 0 {
		return at, 0, fmt.Errorf("--since %q is neither an age, such as 30m or 2d, nor a time, such as %q",
			value, now.Format("2006-01-02 15:04"))
	}
	return at, ago, nil
}
