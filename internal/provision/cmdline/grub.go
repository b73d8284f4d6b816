package cmdline

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/prole-image/prole-image/internal/shared/kernelarg"
)

// ErrNoLinuxLine means that a grub.cfg boots no kernel itself, as with the stub
// on an EFI partition that only loads the real one.
var ErrNoLinuxLine = errors.New("it has no linux line")

// AddGRUB returns a grub.cfg in which every one of args takes effect on every
// linux line. The rest of the script is left as it is.
func AddGRUB(content []byte, args []string) ([]byte, error) {
	out, _, err := ReplaceGRUB(content, nil, args)
	return out, err
}

// ReplaceGRUB is Replace for a grub.cfg. It returns the tokens that it has inserted
// in all linux lines, which are those that can be removed again without loss.
func ReplaceGRUB(content []byte, old, args []string) (out []byte, added []string, err error) {
	wanted, err := splitForGRUB(args)
	if err != nil {
		return nil, nil, err
	}
	text, lines, err := linuxLines(content)
	if err != nil {
		return nil, nil, err
	}
	for _, line := range slices.Backward(lines) {
		for _, i := range lastOf(line.tokens(), old) {
			text = text[:line[i].end] + text[line[i+1].end:]
		}
	}
	text, lines, err = linuxLines([]byte(text))
	if err != nil {
		return nil, nil, err
	}
	added = slices.Clone(wanted)
	for _, line := range slices.Backward(lines) {
		at, missing := place(line.tokens(), wanted)
		added = slices.DeleteFunc(added, func(t string) bool { return !slices.Contains(missing, t) })
		if len(missing) == 0 {
			continue
		}
		if err := checkLength(len(oneLine(append(line.tokens(), missing...))), limit64); err != nil {
			return nil, nil, err
		}
		end := line[at].end
		text = text[:end] + " " + grubWords(missing) + text[end:]
	}
	return []byte(text), added, nil
}

// GRUBDefaults returns shell lines for /etc/default/grub.d that put args into
// each grub.cfg that is generated later.
func GRUBDefaults(args []string) (string, error) {
	wanted, err := splitForGRUB(args)
	if err != nil {
		return "", err
	}
	escape := strings.NewReplacer("$", `\$`, "`", "\\`").Replace
	var b strings.Builder
	fmt.Fprintf(&b, "GRUB_CMDLINE_LINUX=\"$GRUB_CMDLINE_LINUX %s\"\n", escape(grubWords(wanted)))
	b.WriteString("# GRUB_CMDLINE_LINUX_DEFAULT comes later on the line, so what it would undo is repeated there.\n")
	for _, token := range wanted {
		rival, _, _ := strings.Cut(strings.ReplaceAll(token, `"`, ""), "=")
		switch p := kernelarg.Parse(token); {
		case p.Key == "cgroup_enable":
			rival = "cgroup_disable"
		case !p.HasValue || slices.Contains(additive, p.Key):
			continue
		}
		fmt.Fprintf(&b, "case \" $GRUB_CMDLINE_LINUX_DEFAULT\" in *' %s='*) "+
			"GRUB_CMDLINE_LINUX_DEFAULT=\"$GRUB_CMDLINE_LINUX_DEFAULT %s\" ;; esac\n",
			rival, escape(grubWords([]string{token})))
	}
	return b.String(), nil
}

func splitForGRUB(args []string) ([]string, error) {
	wanted, err := Split(args)
	for _, arg := range wanted {
		if strings.ContainsAny(arg, `'\`) {
			return nil, badArg(arg, "holds a single quote or a backslash, which GRUB does not pass on unchanged")
		}
	}
	return wanted, err
}

// grubWords spells tokens for a script. Double quotes are dropped: GRUB would
// escape them, and it puts its own around a word with a space.
func grubWords(tokens []string) string {
	words := make([]string, len(tokens))
	for i, token := range tokens {
		words[i] = strings.ReplaceAll(token, `"`, "")
		if strings.ContainsAny(words[i], blanks+";$|&<>{}#*?[]") {
			words[i] = "'" + words[i] + "'"
		}
	}
	return strings.Join(words, " ")
}

// TextGRUB returns a grub.cfg that shows its menu as text where it used the graphical terminal.
func TextGRUB(content []byte) ([]byte, error) {
	text, err := Text(content)
	if err != nil {
		return nil, err
	}
	all, err := commands(text)
	if err != nil {
		return nil, err
	}
	for _, words := range slices.Backward(all) {
		for i, w := range slices.Backward(words) {
			if words[0].value == "terminal_output" && w.value == "gfxterm" {
				text = text[:words[i-1].end] + " console" + text[w.end:]
			}
		}
	}
	return []byte(text), nil
}
