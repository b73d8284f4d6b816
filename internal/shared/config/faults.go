package config

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/prole-image/prole-image/internal/lib/hint"
)

// Fault is one thing wrong with a config. It never holds a secret.
type Fault struct {
	File string `json:"file"`
	// Line counts from 1. It is 0 for a fault of the whole file.
	Line int `json:"line"`
	// Key is a path such as nodes[0].address.
	Key     string `json:"key"`
	Message string `json:"message"`
	Fix     string `json:"fix"`
}

func (f Fault) String() string {
	where := f.File
	if f.Line > 0 {
		where += fmt.Sprintf(":%d", f.Line)
	}
	if f.Key != "" {
		where += ": " + f.Key
	}
	return fmt.Sprintf("%s: %s\n    fix: %s", where, f.Message, f.Fix)
}

// Faults is everything wrong with a config, in the order of its lines.
type Faults struct {
	List []Fault `json:"faults"`
	// cause is the system's error, for a config that cannot be read.
	cause error
}

func (f *Faults) Unwrap() error { return f.cause }

func (f *Faults) Error() string {
	var lines []string
	if slices.ContainsFunc(f.List, func(fault Fault) bool { return fault.File != f.List[0].File }) {
		lines = append(lines, fmt.Sprintf("the config and its files have %d faults:", len(f.List)))
	} else if len(f.List) > 1 {
		lines = append(lines, fmt.Sprintf("%s has %d faults:", f.List[0].File, len(f.List)))
	}
	for _, fault := range f.List {
		lines = append(lines, fault.String())
	}
	return strings.Join(lines, "\n")
}

// report collects faults, and knows on which line each key was written.
type report struct {
	file   string
	faults []Fault
	lines  map[string]int
	// unread holds the keys whose value was refused while decoding. Later checks
	// see a zero value there, about which they must keep quiet.
	unread map[string]bool
}

func (r *report) at(line int, key, message, fix string) {
	if len(r.faults) < maxFaults {
		r.faults = append(r.faults, Fault{r.file, line, key, message, fix})
	}
}

// fault reports key at its own line, or at that of the nearest key above it.
func (r *report) fault(key, message, fix string) {
	line := 0
	for k := key; k != ""; k = k[:max(0, strings.LastIndexAny(k, ".["))] {
		if r.unread[k] {
			return
		}
		line = cmp.Or(line, r.lines[k])
	}
	r.at(line, key, message, fix)
}

func (r *report) refuse(key, message, fix string) {
	r.fault(key, message, fix)
	r.unread[key] = true
}

func (r *report) given(key string) bool { return r.lines[key] > 0 }

// once reports key if an earlier key in seen had the same value.
func (r *report) once(seen map[string]string, key, value string) {
	if first, ok := seen[value]; !ok {
		seen[value] = key
	} else if value != "" {
		r.fault(key, fmt.Sprintf("%s is already used by %s on line %d", quote(value), first, r.lines[first]),
			"change or remove one of the two")
	}
}

func (r *report) err() error {
	if len(r.faults) == 0 {
		return nil
	}
	slices.SortStableFunc(r.faults, func(a, b Fault) int { return cmp.Compare(a.Line, b.Line) })
	return hint.Usage(&Faults{List: r.faults})
}

func child(key, name string) string {
	if shown := quote(name); shown != `"`+name+`"` || name == "" {
		name = shown
	}
	if key == "" {
		return name
	}
	return key + "." + name
}

func item(key string, i int) string { return fmt.Sprintf("%s[%d]", key, i) }

// quote shows a user's text on one line of bounded length.
func quote(s string) string {
	const most = 320
	if len(s) > most {
		return fmt.Sprintf("%q...", s[:most])
	}
	return fmt.Sprintf("%q", s)
}

// nearest returns the known word of which word is a likely misspelling, or "".
func nearest(word string, known []string) string {
	word = strings.ReplaceAll(strings.ToLower(word), "_", "-")
	best, least := "", min(len(word)/3+1, 4)+1
	for _, k := range known {
		if len(word) > 2*len(k)+4 {
			continue
		}
		if d := editDistance(word, k); d < least {
			best, least = k, d
		}
	}
	return best
}

func editDistance(a, b string) int {
	row := make([]int, len(b)+1)
	for j := range row {
		row[j] = j
	}
	for i := range len(a) {
		diagonal := row[0]
		row[0] = i + 1
		for j := range len(b) {
			if a[i] != b[j] {
				diagonal++
			}
			diagonal, row[j+1] = row[j+1], min(diagonal, row[j]+1, row[j+1]+1)
		}
	}
	return row[len(b)]
}

// choose is the fix for a word that is not among known.
func choose(word string, known []string) string {
	if near := nearest(word, known); near != "" {
		return fmt.Sprintf("did you mean %q?", near)
	}
	return "use one of: " + strings.Join(known, ", ")
}
