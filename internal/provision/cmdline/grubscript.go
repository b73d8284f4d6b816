package cmdline

import (
	"fmt"
	"slices"
	"strings"

	"github.com/prole-image/prole-image/internal/lib/hint"
)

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
