package k3s

import (
	"cmp"
	"context"
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"time"
)

// Exits are the times that k3s has ended by itself, and systemd has started it again.
type Exits struct {
	Count int
	// Last is why it last did, as k3s or else systemd put it. It holds no secret.
	Last string
}

const (
	// journalLines covers a few starts of a server.
	journalLines = 5000
	maxExitText  = 400
)

var (
	// k3s is several programs in one, and each has its own way to end it.
	logrusFatal = regexp.MustCompile(`^time="[^"]*" level=(?:fatal msg=(".*)|error msg=("Shutdown request received.*))`)
	otherFatal  = regexp.MustCompile(`^(?:F\d{4} [^\]]*\] (.+)|E\d{4} [^\]]*\] "command failed" err=(.+)` +
		`|Error: (.+)|((?:panic|fatal error): .+))`)
	processExit = regexp.MustCompile(`^\S+\.service: ((?:Main|Control) process exited, .+)`)
	restart     = regexp.MustCompile(`^\S+\.service: Scheduled restart job`)
)

// RecentExits reads the journal of k3s's unit. It is for people to read: no repair may depend on a line of a log.
func (i Install) RecentExits(ctx context.Context, unit string, within time.Duration) (exits Exits) {
	ctx, cancel := context.WithTimeout(ctx, 10*time.Second)
	defer cancel()
	// A journal that cannot be read tells of none.
	journal, _ := i.Run(ctx, "journalctl", "--quiet", "--no-pager", "--output=cat", "--boot", "--unit="+unit,
		fmt.Sprintf("--since=-%ds", int(within.Seconds())), fmt.Sprint("--lines=", journalLines))
	var fatal, status string
	for line := range strings.SplitSeq(string(journal), "\n") {
		// The first is the cause of those that follow.
		fatal = cmp.Or(fatal, captured(logrusFatal, line), captured(otherFatal, line))
		status = cmp.Or(status, captured(processExit, line))
		if restart.MatchString(line) {
			exits.Count++
			exits.Last = cmp.Or(fatal, status)
			fatal, status = "", ""
		}
	}
	if exits.Last != "" {
		exits.Last = fmt.Sprintf("%.*s", maxExitText, strings.Join(strings.Fields(i.redact(exits.Last)), " "))
	}
	return exits
}

// captured returns the one group that has matched, without the quoting of a log field.
func captured(pattern *regexp.Regexp, line string) string {
	groups := pattern.FindStringSubmatch(line)
	if groups == nil {
		return ""
	}
	text := cmp.Or(groups[1:]...)
	if quoted, err := strconv.QuotedPrefix(text); err == nil && quoted == text {
		text, _ = strconv.Unquote(quoted) // it is a valid one
	}
	return text
}
