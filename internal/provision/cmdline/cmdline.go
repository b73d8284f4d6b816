// Package cmdline edits kernel command lines as tokens, in a Raspberry Pi's
// cmdline.txt and in a grub.cfg. Tokens that are there already keep their
// order, and adding the same arguments twice changes nothing the second time.
package cmdline

import (
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/lib/text"
	"github.com/prole-image/prole-image/internal/shared/kernelarg"
)

// The kernel silently cuts its command line at these lengths, and the Pi's
// firmware or GRUB spends part of that on arguments of its own.
const (
	limit64     = 2048
	limit32     = 1024
	loaderShare = 256
)

// Add returns a cmdline.txt in which every one of args takes effect. The result
// is one line of UTF-8, because the firmware reads no more: flags stranded on
// later lines join the first, and comment lines go.
func Add(content []byte, args []string) ([]byte, error) {
	out, _, err := Replace(content, nil, args)
	return out, err
}

// Replace is Add, after taking out the last occurrence of each of old, so that a copy
// that was there before stays. It also returns the tokens that it has inserted.
func Replace(content []byte, old, args []string) (out []byte, added []string, err error) {
	wanted, err := Split(args)
	if err != nil {
		return nil, nil, err
	}
	for _, arg := range wanted {
		// Raspberry Pi OS looks for these as substrings of the whole line.
		if strings.Contains(arg, "firstboot") || strings.HasPrefix(arg, "resize") {
			return nil, nil, badArg(arg, "would set off Raspberry Pi OS's first-boot scripts at every boot")
		}
	}
	tokens, err := Tokens(content)
	if err != nil {
		return nil, nil, err
	}
	for _, i := range lastOf(tokens, old) {
		tokens = slices.Delete(tokens, i, i+1)
	}
	at, added := place(tokens, wanted)
	out = oneLine(slices.Insert(tokens, at, added...))
	if err := checkLength(len(out), limit64); err != nil && len(added) > 0 {
		return nil, nil, err
	}
	return out, added, nil
}

// Tokens returns the tokens of a cmdline.txt, from all its lines but comments.
func Tokens(content []byte) ([]string, error) {
	text, err := Text(content)
	if err != nil {
		return nil, err
	}
	var tokens []string
	for i, line := range strings.Split(text, "\n") {
		if strings.HasPrefix(strings.TrimLeft(line, blanks), "#") {
			continue
		}
		more, closed := kernelarg.Fields(line)
		if !closed {
			return nil, hint.With(fmt.Errorf("line %d: a double quote is never closed", i+1),
				"close or remove the quote")
		}
		// Joining a spare copy of the whole line to the first would change what boots.
		if slices.ContainsFunc(tokens, isRoot) && slices.ContainsFunc(more, isRoot) {
			return nil, hint.With(fmt.Errorf("line %d is a second command line, with a root= of its own", i+1),
				"keep one of the two lines, or start the other with #")
		}
		tokens = append(tokens, more...)
	}
	return tokens, nil
}

// Check32Bit reports a cmdline.txt that is too long for a 32-bit kernel. Add
// knows only the limit of a 64-bit one.
func Check32Bit(content []byte) error { return checkLength(len(content), limit32) }

func checkLength(n, limit int) error {
	if room := limit - loaderShare; n > room {
		return hint.With(fmt.Errorf("the kernel command line would be %d bytes long, and only %d are sure to "+
			"reach the kernel", n, room),
			"shorten kernel-args; module options can go in a file under /etc/modprobe.d instead")
	}
	return nil
}

func oneLine(tokens []string) []byte { return []byte(strings.Join(tokens, " ") + "\n") }

func isRoot(token string) bool { return kernelarg.Parse(token).Key == "root" }

const blanks = " \t\v\f"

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

// editorMarks are what editors and web pages leave in a file, unseen.
var editorMarks = strings.NewReplacer("\r\n", "\n", "\r", "\n", "\ufeff", "", "\u200b", "", "\u00a0", " ", "\x1a", "")

// Text returns a boot file's content with plain line ends and no byte order
// mark, from UTF-8 or UTF-16. Bytes of any other encoding pass through.
func Text(content []byte) (string, error) {
	plain := text.Decode(content)
	// Taking one mark out can bring the bytes of another together.
	for previous := ""; plain != previous; {
		previous, plain = plain, editorMarks.Replace(plain)
	}
	plain = strings.TrimRight(plain, "\x00")
	if strings.Contains(plain, "\x00") || strings.Contains(plain, "\xff\xfe") || strings.Contains(plain, "\xfe\xff") {
		return "", hint.With(errors.New("it is not a text file"), "save it again as plain UTF-8 text")
	}
	return plain, nil
}
