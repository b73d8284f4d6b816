package cmdline

import (
	"fmt"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/lib/text"
	"github.com/prole-image/prole-image/internal/shared/kernelarg"
)

// additive lists the keys whose repeats add up. For the others the last one wins.
var additive = []string{
	"cgroup_enable", "cgroup_disable", "systemd.mask", "systemd.wants", "systemd.setenv",
	"modprobe.blacklist", "modules_load", "hugepagesz", "hugepages", "memmap",
}

// undoes reports whether p cancels an earlier q.
func undoes(p, q kernelarg.Param) bool {
	if p.Key == "cgroup_disable" && q.Key == "cgroup_enable" {
		enabled := strings.Split(q.Value, ",")
		return slices.ContainsFunc(strings.Split(p.Value, ","),
			func(c string) bool { return slices.Contains(enabled, c) })
	}
	return p.Key == q.Key && p != q && !slices.Contains(additive, p.Key)
}

// Split returns args as single tokens, without repeats. One entry may hold
// several, as when a line is pasted from a guide.
func Split(args []string) ([]string, error) {
	var tokens []string
	for _, arg := range args {
		if line := strings.ReplaceAll(arg, "\t", " "); text.Printable(line) != line || !utf8.ValidString(arg) {
			return nil, badArg(arg, "holds a line break or another character that cannot be printed")
		}
		more, closed := kernelarg.Fields(arg)
		if !closed {
			return nil, badArg(arg, "has a double quote that is never closed")
		}
		for _, token := range more {
			p := kernelarg.Parse(token)
			if p.Key == "" || p.Key == "__" || token[0] == '#' {
				return nil, badArg(token, "is not a kernel parameter")
			}
			// Each hugepages= counts for the hugepagesz= before it, so a repeat has a meaning.
			repeated := slices.ContainsFunc(tokens, func(t string) bool { return kernelarg.Parse(t) == p })
			if p.Key == "hugepages" || !repeated {
				tokens = append(tokens, token)
			}
		}
	}
	for _, off := range tokens {
		for _, on := range tokens {
			if p, q := kernelarg.Parse(off), kernelarg.Parse(on); p.Key != q.Key && undoes(p, q) {
				return nil, badArg(off, "contradicts "+on)
			}
		}
	}
	return tokens, nil
}

func badArg(arg, why string) error {
	return hint.Usage(hint.With(fmt.Errorf("kernel argument %q %s", arg, why), "correct or remove it in kernel-args"))
}

// kernelPart returns the tokens before "--". The rest belong to init.
func kernelPart(tokens []string) []string {
	if i := slices.Index(tokens, "--"); i >= 0 {
		return tokens[:i]
	}
	return tokens
}

// place returns those of wanted that have no effect in tokens, and the index
// at which they belong.
func place(tokens, wanted []string) (at int, missing []string) {
	var have, want []kernelarg.Param
	for _, token := range kernelPart(tokens) {
		have = append(have, kernelarg.Parse(token))
	}
	for _, token := range wanted {
		want = append(want, kernelarg.Parse(token))
	}
	// Vendor scripts cut the line from one of these to its end.
	at = slices.IndexFunc(have, func(p kernelarg.Param) bool {
		return p.Key == "quiet" || p.Key == "init" || p.Key == "systemd.run"
	})
	if at < 0 {
		at = len(have)
	}
	for i, w := range want {
		// A token that is wanted again must be there again.
		copies, after := 0, 0
		for _, earlier := range want[:i] {
			if earlier == w {
				copies--
			}
		}
		for j, p := range have {
			switch {
			case p == w:
				copies++
			case undoes(p, w) && !slices.Contains(want[i:], p):
				copies, after = 0, j+1
			}
		}
		// What goes in ahead of w in this same edit must not have the last word either.
		if copies <= 0 || slices.ContainsFunc(missing, func(m string) bool { return undoes(kernelarg.Parse(m), w) }) {
			missing = append(missing, wanted[i])
			at = max(at, after)
		}
	}
	return at, missing
}

// lastOf returns the index of the last occurrence of each of args, highest first.
func lastOf(tokens, args []string) []int {
	var found []int
	for _, arg := range args {
		for i, token := range slices.Backward(kernelPart(tokens)) {
			if kernelarg.Parse(token) == kernelarg.Parse(arg) && !slices.Contains(found, i) {
				found = append(found, i)
				break
			}
		}
	}
	slices.Sort(found)
	slices.Reverse(found)
	return found
}
