// Package textblock marks our lines in a file that has no drop-ins, so that they can be taken out again.
package textblock

import (
	"slices"
	"strings"
)

// Begin is the comment that opens a block.
func Begin(name string) string { return "# Begin prole-image: " + name }

func end(name string) string { return "# End prole-image: " + name }

// New returns the lines of text, which ends in a newline, between the marks.
func New(name, text string) []string {
	return strings.Split(Begin(name)+"\n"+text+end(name), "\n")
}

// Without leaves a block alone if it has lost a mark, so that none of the user's lines go with it.
func Without(lines []string, name string) []string {
	start := -1
	for i, line := range lines {
		if line := strings.TrimSpace(line); line == Begin(name) {
			start = i
		} else if line == end(name) && start >= 0 {
			return slices.Delete(lines, start, i+1)
		}
	}
	return lines
}
