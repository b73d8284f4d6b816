package ext4

import (
	"bytes"
	"fmt"
	"io"
	"io/fs"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/prole-image/prole-image/internal/image/imagefs"
)

// FuzzOpen damages real filesystems, then reads and edits them. The input is a
// list of four-byte changes, which are aimed at the bytes that a clean run reads
// as metadata: mutating a whole image would spend nearly all its time on the rest.
func FuzzOpen(f *testing.F) {
	type base struct {
		image   []byte
		targets []int
	}
	var bases []base
	for _, features := range []string{"", ",64bit,^resize_inode,meta_bg", ",^extent", ",metadata_csum"} {
		fl := flavour{features: plain.features + features, options: "-b 1024 -g 512 -N 192"}
		if !strings.Contains(features, "meta_bg") {
			fl.options += " -E resize=32768"
		}
		image := append(mkfs(f, fl, 900*1024, false).populate(fl).bytes(), make([]byte, 700*1024)...)
		spy := &readSpy{memory: slices.Clone(image), seen: make([]bool, len(image))}
		must(f, exercise(spy, int64(len(image))))
		b := base{image: image}
		for at, seen := range spy.seen {
			// Runs of one byte are padding or names; the numbers lie at their edges.
			if seen && at > 2 && at+4 < len(image) && !bytes.Equal(image[at-3:at+2], image[at-1:at+4]) {
				b.targets = append(b.targets, at)
			}
		}
		bases = append(bases, b)
	}
	r := rand.New(rand.NewPCG(1, 1))
	for i := range 24 {
		f.Add(uint8(i), []byte(noise(r.Uint64(), 4*(1+r.IntN(20)))))
	}
	var dev memory
	f.Fuzz(func(_ *testing.T, which uint8, changes []byte) {
		b := bases[int(which)%len(bases)]
		dev = append(dev[:0], b.image...)
		for ; len(changes) >= 4; changes = changes[4:] {
			dev[b.targets[int(le.Uint32(changes)>>8)%len(b.targets)]] = changes[0]
		}
		_ = exercise(dev, int64(len(dev))) // any error will do; a panic or a hang will not
	})
}

// readSpy notes which bytes are read in pieces as small as metadata is.
type readSpy struct {
	memory
	seen []bool
}

func (s *readSpy) ReadAt(p []byte, at int64) (int, error) {
	for i := 0; len(p) <= 1024 && i < len(p); i++ {
		s.seen[at+int64(i)] = true
	}
	return s.memory.ReadAt(p, at)
}

// exercise uses every operation, going on after failures, and returns the last of those.
func exercise(dev imagefs.Device, size int64) (last error) {
	try := func(err error) {
		if err != nil {
			last = err
		}
	}
	f, err := Open(dev, 0, size)
	if err != nil {
		return err
	}
	_, err = f.Used()
	try(err)
	buf := make([]byte, 40_000)
	try(fs.WalkDir(f, ".", func(name string, d fs.DirEntry, err error) error {
		try(err)
		if err != nil || strings.HasPrefix(name, "usr/bin/") {
			return nil //nolint:nilerr // try has checked the error, and the walk goes on
		}
		file, err := f.Open(name)
		try(err)
		if err == nil && d.Type().IsRegular() {
			_, _ = io.ReadFull(file, buf)
		}
		return nil
	}))
	_, err = f.ReadFile("etc/linked")
	try(err)
	e, err := Edit(dev, 0, size, testNow)
	if err != nil {
		return err
	}
	for _, name := range []string{"lib/holes", "etc/attr1", "etc/linked", "lost+found"} {
		try(e.Remove(name))
	}
	try(e.Grow(size))
	try(e.WriteFile("lib/large", bytes.NewReader(buf), int64(len(buf)), Attr{}))
	try(e.Mkdir("new/dir", Attr{}))
	for i := range 5 {
		try(e.Symlink(fmt.Sprintf("etc/bin/%0250d", i), "x"))
		try(e.Symlink(fmt.Sprintf("etc/%0250d", i), strings.Repeat("x", 99)))
	}
	try(e.Flush())
	return last
}
