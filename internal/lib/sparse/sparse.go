// Package sparse tells the bytes of a file that matter from its holes and zeros.
package sparse

import (
	"bytes"
	"iter"
	"os"
)

type Range struct{ Offset, Length int64 }

// End is the offset after its last byte.
func (r Range) End() int64 { return r.Offset + r.Length }

// Extend appends a range, joined to the last if it starts within or right after that. An empty one is left out.
func Extend(ranges []Range, offset, length int64) []Range {
	if n := len(ranges) - 1; n >= 0 && ranges[n].Offset <= offset && offset <= ranges[n].End() {
		ranges[n].Length = max(ranges[n].Length, offset+length-ranges[n].Offset)
	} else if length > 0 {
		ranges = append(ranges, Range{offset, length})
	}
	return ranges
}

func IsZero(p []byte) bool { return bytes.Count(p, []byte{0}) == len(p) }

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
