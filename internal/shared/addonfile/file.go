package addonfile

import (
	"bufio"
	"bytes"
	"cmp"
	"compress/gzip"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"slices"
)

// Marshal returns the file's content, which is the same for the same add-ons.
func Marshal(vip netip.Addr, addons []Addon) ([]byte, error) {
	index := Index{Version: Version, VIP: vip}
	var objects bytes.Buffer
	count, lines := 0, json.NewEncoder(&objects)
	for _, a := range addons {
		a.Steps = slices.Clone(a.Steps)
		begin := objects.Len()
		for i := range a.Steps {
			step := &a.Steps[i]
			step.First, step.Count = count, len(step.Objects)
			count += step.Count
			for _, o := range step.Objects {
				if err := lines.Encode(o); err != nil {
					return nil, fmt.Errorf("encode the %s: %w", o.Ref, err)
				}
			}
		}
		a.Digest = fmt.Sprintf("%.16x", sha256.Sum256(objects.Bytes()[begin:]))
		index.Addons = append(index.Addons, a)
	}
	sum := sha256.New()
	sum.Write(objects.Bytes())
	if err := json.NewEncoder(sum).Encode(index); err != nil {
		return nil, err
	}
	index.ID = fmt.Sprintf("%.16x", sum.Sum(nil))

	var file bytes.Buffer
	z := gzip.NewWriter(&file)
	if err := json.NewEncoder(z).Encode(index); err != nil {
		return nil, err
	}
	_, err := objects.WriteTo(z)
	err = errors.Join(err, z.Close())
	return file.Bytes(), err
}

// Reader reads a bundle from front to back.
type Reader struct {
	Index
	lines *bufio.Reader
	// next is the number of the object that lines is at.
	next int
}

// Open reads the index.
func Open(file io.Reader) (*Reader, error) {
	z, err := gzip.NewReader(file)
	if err != nil {
		return nil, fmt.Errorf("read the add-ons: %w", err)
	}
	r := &Reader{lines: bufio.NewReader(z)}
	line, err := r.lines.ReadBytes('\n')
	if err := cmp.Or(err, json.Unmarshal(line, &r.Index)); err != nil {
		return nil, fmt.Errorf("read the add-ons: %w", err)
	}
	if r.Version < 1 || r.Version > Version {
		return nil, fmt.Errorf("the add-ons have format %d, and this release reads format %d", r.Version, Version)
	}
	return r, nil
}

// Object returns the object with this number, which must be higher than that of the call before.
func (r *Reader) Object(number int) (o Object, err error) {
	if number < r.next {
		return o, fmt.Errorf("object %d of the add-ons has been passed", number)
	}
	var line []byte
	for ; r.next <= number && err == nil; r.next++ {
		line, err = r.lines.ReadBytes('\n')
	}
	if err := cmp.Or(err, json.Unmarshal(line, &o)); err != nil {
		return o, fmt.Errorf("read object %d of the add-ons: %w", number, err)
	}
	return o, nil
}
