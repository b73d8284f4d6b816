//go:build linux

package apt

import (
	"context"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/prole-image/prole-image/internal/shared/protocol"
)

const (
	lists  = "/var/lib/apt/lists"
	status = "/var/lib/dpkg/status"
)

// Pending goes by the lists that the machine has, and writes nothing. unfinished is true after an interrupted dpkg.
func (s System) Pending(ctx context.Context) (pending []protocol.Package, unfinished bool, _ error) {
	out, err := s.upgrade(ctx, append([]string{"--simulate"}, noFiles...)...)
	unfinished = len(s.glob("/var/lib/dpkg/updates/[0-9]*")) > 0
	for line := range strings.Lines(string(out)) {
		// Inst libc6 [2.41-6] (2.41-12 Debian:13.1/stable [amd64])
		switch words := strings.Fields(line); {
		case len(words) < 4:
		case words[0] == "Inst" && strings.HasPrefix(words[2], "["):
			pending = append(pending,
				protocol.Package{Name: words[1], From: strings.Trim(words[2], "[]"), To: strings.Trim(words[3], "(")})
		case words[0] == "Inst":
			pending = append(pending, protocol.Package{Name: words[1], To: strings.Trim(words[2], "(")})
		case words[0] == "Conf" && !has(pending, words[1]):
			unfinished = true
		}
	}
	slices.SortFunc(pending, func(a, b protocol.Package) int { return strings.Compare(a.Name, b.Name) })
	return pending, unfinished, err
}

// noFiles keeps apt from writing its caches and its log.
var noFiles = strings.Fields("-o Dir::Cache::pkgcache= -o Dir::Cache::srcpkgcache= -o Dir::Log::Planner=")

func has(packages []protocol.Package, name string) bool {
	return slices.ContainsFunc(packages, func(p protocol.Package) bool { return p.Name == name })
}

// Changed is when packages were last installed. It is zero on a system without dpkg.
func (s System) Changed() time.Time { return s.modified(status) }

// ListsDate is a time as of which the lists are known to be current, or zero if there
// are none. refreshed is the last success of Refresh; apt dates a list as its mirror does.
func (s System) ListsDate(refreshed time.Time) time.Time {
	if len(s.glob(lists+"/*_Packages*")) == 0 {
		return time.Time{}
	}
	dates := []time.Time{refreshed, s.modified("/var/lib/apt/periodic/update-success-stamp")}
	for _, release := range s.glob(lists + "/*Release") {
		dates = append(dates, release.ModTime())
	}
	return slices.MaxFunc(dates, time.Time.Compare)
}

func (s System) modified(file string) time.Time {
	info, err := os.Stat(s.Path(file))
	if err != nil {
		return time.Time{}
	}
	return info.ModTime()
}
