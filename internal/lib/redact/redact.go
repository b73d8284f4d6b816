// Package redact finds secrets, and takes them out of text.
package redact

import (
	"bufio"
	"cmp"
	"encoding/base64"
	"encoding/json"
	"errors"
	"io"
	"net/url"
	"slices"
	"strconv"
	"strings"
)

// Mark stands in the place of a secret.
const Mark = "[redacted]"

// Secrets are those that are known.
type Secrets struct {
	all      []string
	replacer *strings.Replacer
}

// New also covers the forms that a secret takes in quotes, JSON, a URL and base64, and each of its lines.
func New(secrets ...string) Secrets {
	var all []string
	for _, secret := range secrets {
		for line := range strings.Lines(secret) {
			line = strings.TrimSpace(line)
			quoted := strconv.Quote(line)
			inJSON, _ := json.Marshal(line) // a string
			all = append(all, line, quoted[1:len(quoted)-1], string(inJSON[1:len(inJSON)-1]),
				url.QueryEscape(line), url.PathEscape(line))
			if len(line) >= 6 {
				all = append(all, base64.RawStdEncoding.EncodeToString([]byte(line)))
			}
		}
	}
	return exactly(all)
}

func exactly(all []string) Secrets {
	// A switch such as anonymous-auth=false has the shape of a secret.
	all = slices.DeleteFunc(all, func(s string) bool { return s == "" || s == "true" || s == "false" })
	// Where two begin at one place, the longer must win.
	slices.SortFunc(all, func(a, b string) int { return cmp.Or(cmp.Compare(len(b), len(a)), cmp.Compare(a, b)) })
	all = slices.Compact(all)
	pairs := []string{Mark, Mark} // the text may have been through this before
	for _, secret := range all {
		pairs = append(pairs, secret, Mark)
	}
	return Secrets{all, strings.NewReplacer(pairs...)}
}

// Known takes out these secrets alone, which costs a small board little.
func (s Secrets) Known(text string) string { return s.replacer.Replace(text) }

// All also takes out whatever looks like a secret. It is for one line, or a few.
func (s Secrets) All(text string) string {
	shaped := Shaped(text)
	if len(shaped) == 0 {
		return s.Known(text)
	}
	here := slices.DeleteFunc(slices.Clone(s.all), func(secret string) bool { return !strings.Contains(text, secret) })
	return exactly(append(here, New(shaped...).all...)).Known(text)
}

// Lines copies each line through clean. It drops one that an error has cut short, which may end in half a secret.
func Lines(dst io.Writer, src io.Reader, clean func(string) string) error {
	for r := bufio.NewReader(src); ; {
		line, err := r.ReadString('\n')
		if err != nil && !errors.Is(err, io.EOF) {
			return err
		}
		if _, writeErr := io.WriteString(dst, clean(line)); writeErr != nil || err != nil {
			return writeErr
		}
	}
}
