package output

import (
	"os"
	"sort"

	"github.com/prole-image/prole-image/internal/lib/sparse"
)

// source reads the raw image without touching its holes.
type source struct {
	file *os.File
	size int64
	data []sparse.Range // in order; all else is zero
}

func newSource(file *os.File) (*source, error) {
	info, err := file.Stat()
	if err != nil {
		return nil, err
	}
	s := &source{file: file, size: info.Size()}
	for start, end := range sparse.Data(file, 0, s.size) {
		s.data = sparse.Extend(s.data, start, end-start)
	}
	return s, nil
}

// within returns the data ranges that overlap r.
func (s *source) within(r sparse.Range) []sparse.Range {
	data := s.data[sort.Search(len(s.data), func(i int) bool { return s.data[i].End() > r.Offset }):]
	return data[:sort.Search(len(data), func(i int) bool { return data[i].Offset >= r.End() })]
}

func (s *source) isHole(r sparse.Range) bool { return len(s.within(r)) == 0 }

func (s *source) read(p []byte, offset int64) error {
	var filled int64
	for _, d := range s.within(sparse.Range{Offset: offset, Length: int64(len(p))}) {
		start, end := max(d.Offset-offset, 0), min(d.End()-offset, int64(len(p)))
		clear(p[filled:start])
		if _, err := s.file.ReadAt(p[start:end], offset+start); err != nil {
			return err
		}
		filled = end
	}
	clear(p[filled:])
	return nil
}
