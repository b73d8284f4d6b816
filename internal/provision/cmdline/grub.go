package cmdline

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/prole-image/prole-image/internal/lib/hint"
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

// word is one word of a GRUB script, without its quoting.
type word struct {
	value string
	end   int // the offset in the script just after it
}

// linuxLine is the words of a linux command from the kernel's path on.
type linuxLine []word

func (l linuxLine) tokens() []string {
	var tokens []string
	for _, w := range l[1:] {
		tokens = append(tokens, w.value)
	}
	return tokens
}

func linuxLines(content []byte) (string, []linuxLine, error) {
	text, err := Text(content)
	if err != nil {
		return "", nil, err
	}
	all, err := commands(text)
	if err != nil {
		return "", nil, err
	}
	var lines []linuxLine
	for _, words := range all {
		// A memory tester is loaded like a kernel, but has options of its own.
		if len(words) >= 2 && slices.Contains([]string{"linux", "linux16", "linuxefi"}, words[0].value) &&
			!strings.Contains(words[1].value, "memtest") {
			lines = append(lines, words[1:])
		}
	}
	if len(lines) == 0 {
		return "", nil, ErrNoLinuxLine
	}
	return text, lines, nil
}

const commandEnds = "\n;{}"

// keywords may stand before a command.
var keywords = []string{"if", "elif", "then", "else", "do"}

// commands cuts a script into commands, and those into words.
func commands(text string) ([][]word, error) {
	all := [][]word{nil}
	for i := 0; i < len(text); {
		switch c := text[i]; {
		case strings.IndexByte(blanks, c) >= 0:
			i++
		case strings.HasPrefix(text[i:], "\\\n"):
			i += 2
		case strings.IndexByte(commandEnds, c) >= 0:
			all = append(all, nil)
			i++
		case c == '#':
			comment, _, _ := strings.Cut(text[i:], "\n")
			i += len(comment)
		default:
			w, ok := readWord(text, i)
			if !ok {
				err := fmt.Errorf("line %d: a quote, escape or ${ is never closed", 1+strings.Count(text[:i], "\n"))
				return nil, hint.With(err, "fix the script; grub-script-check finds such faults")
			}
			if last := len(all) - 1; all[last] != nil || !slices.Contains(keywords, w.value) {
				all[last] = append(all[last], w)
			}
			i = w.end
		}
	}
	return all, nil
}

func readWord(text string, i int) (w word, ok bool) {
	var value strings.Builder
	var quote byte
	for ; i < len(text); i++ {
		switch c := text[i]; {
		case quote != 0 && c == quote:
			quote = 0
		case quote == '\'':
			value.WriteByte(c)
		case c == '\\':
			i++
			if i == len(text) {
				return word{}, false
			}
			if text[i] != '\n' {
				value.WriteByte(text[i])
			}
		case quote != 0:
			value.WriteByte(c)
		case c == '"' || c == '\'':
			quote = c
		case strings.HasPrefix(text[i:], "${"):
			n := strings.IndexByte(text[i:], '}')
			if n < 0 {
				return word{}, false
			}
			value.WriteString(text[i : i+n+1])
			i += n
		case strings.IndexByte(blanks+commandEnds, c) >= 0:
			return word{value.String(), i}, true
		default:
			value.WriteByte(c)
		}
	}
	return word{value.String(), i}, quote == 0
}
