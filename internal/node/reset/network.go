//go:build linux

package reset

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/prole-image/prole-image/internal/lib/atomicfile"
	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/lib/text"
	"github.com/prole-image/prole-image/internal/shared/paths"
)

const podBridge = "cni0"

// k3sLinks is far fewer than netconf.Prefixes, which has Docker's and Tailscale's too.
var k3sLinks = []string{podBridge, "flannel.1", "flannel-v6.1", "flannel-wg", "flannel-wg-v6", "kube-ipvs0"}

// findLinks returns the pods' ends of their veth pairs, which only their bridge tells from others', and k3s's own
// links.
func findLinks() (pods, own []netlink.Link, err error) {
	all, err := netlink.LinkList()
	// The kernel is still taking the pods' namespaces apart.
	for tries := 0; errors.Is(err, netlink.ErrDumpInterrupted) && tries < 20; tries++ {
		all, err = netlink.LinkList()
	}
	if err != nil {
		return nil, nil, fmt.Errorf("list the network interfaces: %w", err)
	}
	bridge := slices.IndexFunc(all, func(l netlink.Link) bool { return l.Attrs().Name == podBridge })
	for _, link := range all {
		if slices.Contains(k3sLinks, link.Attrs().Name) {
			own = append(own, link)
		} else if bridge >= 0 && link.Type() == "veth" && link.Attrs().MasterIndex == all[bridge].Attrs().Index {
			pods = append(pods, link)
		}
	}
	return pods, own, nil
}

func deleteLinks(ctx context.Context) error {
	pods, own, err := findLinks()
	if err != nil {
		return err
	}
	for _, link := range slices.Concat(pods, own) {
		if err := ctx.Err(); err != nil {
			return err
		}
		if err := netlink.LinkDel(link); err != nil && !errors.Is(err, unix.ENODEV) {
			return fmt.Errorf("delete the interface %s: %w", link.Attrs().Name, err)
		}
	}
	return nil
}

// systemDirs are searched for iptables. PATH is not, since sudo and cron each have their own.
var systemDirs = []string{"/usr/local/sbin", "/usr/sbin", "/sbin", "/usr/bin"}

// backends are the two programs behind every iptables command. Each sees only
// its own rules, and k3s may have used either.
var backends = []string{"xtables-nft-multi", "xtables-legacy-multi"}

// cleanup is the input for one run of iptables-restore.
type cleanup struct {
	program, family string
	script          string
	chains          int
}

// findIptables returns a program for each backend: the system's, or else k3s's.
func (l *layout) findIptables() (programs []string) {
	dirs := slices.Clone(systemDirs)
	if l.hasDisk {
		unpacked := l.tree.host(l.rancher(unpackedDir).String())
		// Each release is unpacked under its hash. The pattern is valid.
		bundled, _ := fs.Glob(os.DirFS(unpacked), "[0-9a-f][0-9a-f]*/bin/aux")
		for _, dir := range bundled {
			dirs = append(dirs, filepath.Join(unpacked, dir))
		}
	}
	for _, backend := range backends {
		for _, dir := range dirs {
			if path, err := exec.LookPath(filepath.Join(dir, backend)); err == nil {
				programs = append(programs, path)
				break
			}
		}
	}
	return programs
}

func (l *layout) findCleanups(ctx context.Context) ([]cleanup, error) {
	var cleanups []cleanup
	var errs []error
	answered := false
	for _, backend := range l.findIptables() {
		for _, family := range []string{"iptables", "ip6tables"} {
			saved, err := l.run(ctx, backend, family+"-save")
			if err != nil {
				errs = append(errs, err)
				continue
			}
			answered = true
			if script, chains := undoScript(string(saved)); script != "" {
				cleanups = append(cleanups, cleanup{backend, family, script, chains})
			}
		}
	}
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	// A kernel may lack a backend or a family, which then has no rules, but not all of them.
	if len(errs) > 0 && !answered {
		return nil, hint.With(fmt.Errorf("read the firewall: %w", errors.Join(errs...)),
			"fix iptables, so that `iptables-save` works, and run the reset again")
	}
	return cleanups, nil
}

func (j *job) clearFirewall(ctx context.Context) error {
	cleanups, err := j.findCleanups(ctx)
	if err != nil {
		return err
	}
	input := j.tree.host(paths.RunDir + "/reset-firewall")
	defer os.Remove(input)
	for _, c := range cleanups {
		if err := ctx.Err(); err != nil {
			return err
		}
		if _, err := atomicfile.Write(input, []byte(c.script), 0o600); err != nil {
			return err
		}
		if _, err := j.run(ctx, c.program, c.family+"-restore", "--noflush", "--wait=30", input); err != nil {
			return hint.With(fmt.Errorf("remove k3s's firewall rules: %w", err),
				"reboot, which clears them, and run the reset again")
		}
	}
	return nil
}

// table is one table of iptables-save's output.
type table struct {
	name   string
	chains []string
	rules  []rule
}

type rule struct {
	// spec is the line after -A.
	spec                   string
	chain, target, comment string
}

var (
	// word keeps a quoted string whole, so that the text of a comment is never taken for an option.
	word = regexp.MustCompile(`"(?:[^"\\]|\\.)*"|\S+`)
	// networkName finds the network that a CNI plugin names in a comment.
	networkName = regexp.MustCompile(`name: \\"([^"\\]+)\\" id: `)
)

func parseSaved(saved string) (tables []*table) {
	t := &table{}
	for line := range strings.SplitSeq(saved, "\n") {
		if name, ok := strings.CutPrefix(line, "*"); ok {
			t = &table{name: name}
			tables = append(tables, t)
		} else if declared, ok := strings.CutPrefix(line, ":"); ok {
			name, _, _ := strings.Cut(declared, " ")
			t.chains = append(t.chains, name)
		} else if spec, ok := strings.CutPrefix(line, "-A "); ok {
			t.rules = append(t.rules, parseRule(spec))
		}
	}
	return tables
}

func parseRule(spec string) rule {
	r := rule{spec: spec}
	r.chain, _, _ = strings.Cut(spec, " ")
	for words := word.FindAllString(spec, -1); len(words) > 1; words = words[1:] {
		switch words[0] {
		case "-j", "-g":
			r.target, words = words[1], words[1:]
		case "--comment":
			r.comment, words = strings.TrimPrefix(words[1], `"`), words[1:]
		}
	}
	return r
}

// network is the CNI network that a rule was made for, or "".
func (r rule) network() string {
	if match := networkName.FindStringSubmatch(r.comment); match != nil {
		return match[1]
	}
	return ""
}

// undoScript returns the input for iptables-restore --noflush that removes k3s's
// part of saved, and the number of chains in that. It is empty if there is none.
func undoScript(saved string) (script string, chains int) {
	tables := parseSaved(saved)
	// Podman and nerdctl run the same CNI plugins. Beside them, only the chains of k3s's own pods go.
	sharedCNI, podChains := false, map[string]bool{}
	for _, t := range tables {
		for _, r := range t.rules {
			if network := r.network(); network == cniNetwork {
				podChains[r.target] = true
			} else if network != "" {
				sharedCNI = true
			}
		}
	}
	ours := func(chain string) bool {
		return text.HasPrefix(chain, "KUBE-", "FLANNEL-") ||
			strings.HasPrefix(chain, "CNI-") && (!sharedCNI || podChains[chain])
	}

	var out strings.Builder
	for _, t := range tables {
		var flush, unhook, drop []string
		for _, chain := range t.chains {
			if ours(chain) {
				flush, drop = append(flush, ":"+chain+" - [0:0]"), append(drop, "-X "+chain)
			}
		}
		for _, r := range t.rules {
			// Flannel and the network policy controller also put rules that do not jump into the built-in chains.
			if !ours(r.chain) && (ours(r.target) || text.HasPrefix(r.comment, "flanneld ", "KUBE-ROUTER ")) {
				unhook = append(unhook, "-D "+r.spec)
			}
		}
		if lines := slices.Concat(flush, unhook, drop); len(lines) > 0 {
			fmt.Fprintf(&out, "*%s\n%s\nCOMMIT\n", t.name, strings.Join(lines, "\n"))
			chains += len(drop)
		}
	}
	return out.String(), chains
}
