package cmdline

import (
	"regexp"
	"slices"
	"strings"
)

// Edit returns a cmdline.txt with each token replaced by what edit returns for it, which is "" to take it out.
func Edit(content []byte, edit func(token string) string) ([]byte, error) {
	tokens, err := Tokens(content)
	for i := range tokens {
		tokens[i] = edit(tokens[i])
	}
	return oneLine(slices.DeleteFunc(tokens, func(token string) bool { return token == "" })), err
}

// EditGRUB is Edit for the linux lines of a grub.cfg, from the first to the last.
func EditGRUB(content []byte, edit func(token string) string) ([]byte, error) {
	text, lines, err := linuxLines(content)
	var out strings.Builder
	done := 0
	for _, line := range lines {
		for i, w := range line[1:] {
			edited := edit(w.value)
			if edited == w.value {
				continue
			}
			out.WriteString(text[done:line[i].end])
			done = w.end
			if edited != "" {
				out.WriteString(" " + grubWords([]string{edited}))
			}
		}
	}
	return []byte(out.String() + text[done:]), err
}

var (
	defaultsLine  = regexp.MustCompile(`(?m)^([ \t]*(?:export +)?GRUB_CMDLINE_LINUX\w*=)("(?:[^"\\]|\\.|\\\n)*"|.*)`)
	defaultsToken = regexp.MustCompile(`(?:[^\s"'\\]|\\")+`)
)

// EditGRUBDefaults is Edit for the arguments that /etc/default/grub assigns.
func EditGRUBDefaults(content []byte, edit func(token string) string) ([]byte, error) {
	return defaultsLine.ReplaceAllFunc(content, func(line []byte) []byte {
		parts := defaultsLine.FindStringSubmatch(string(line))
		return []byte(parts[1] + defaultsToken.ReplaceAllStringFunc(parts[2], edit))
	}), nil
}
