// Package sparse finds the holes of a file, on systems that report them truly.
package sparse

import (
	"iter"
	"os"
)

// Data yields the start and end of each stretch of f between from and to that may be other than zeros.
func Data(f *os.File, from, to int64) iter.Seq2[int64, int64] {
	return func(yield func(int64, int64) bool) {
		for from < to {
			start, end := next(f, from, to)
			if start >= to || !yield(start, end) {
				return
			}
			from = end
		}
	}
}
