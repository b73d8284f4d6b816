// Package addonfile is the file in which the builder hands a cluster its add-ons.
//
// It is gzip around lines of JSON: the Index, and then every object in the order
// of the steps. So a reader needs room for one object at a time.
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

// Path is where an image that may become a server has the bundle. It may hold secrets, so it is root-only.
const Path = "/etc/prole/addons.gz"

// Version is the format that this release writes. Every later release reads it.
const Version = 1

// Index says what is to be done, and in which order.
type Index struct {
	Version int `json:"version"`
	// ID is a digest of the whole content, however it was compressed.
	ID string `json:"id"`
	// VIP is the API's virtual address, if it has one.
	VIP    netip.Addr `json:"vip,omitzero"`
	Addons []Addon    `json:"addons"`
}

type Addon struct {
	Name string `json:"name"`
	// After names an earlier add-on that must be ready before this one begins.
	After string `json:"after,omitempty"`
	// Secret is true if any of its objects holds a secret.
	Secret bool `json:"secret,omitempty"`
	// Digest changes with any of its objects.
	Digest string `json:"digest,omitempty"`
	Steps  []Step `json:"steps"`
}

// Step creates its objects, and is finished once all its waits have ended.
type Step struct {
	Name string `json:"name"`
	// Objects are given to Marshal. In an Index that was read, First and Count say where they are.
	Objects []Object `json:"-"`
	First   int      `json:"first"`
	Count   int      `json:"count"`
	Waits   []Wait   `json:"waits,omitempty"`
}

// Ref names an object. Where its kind has a namespace, an empty one is "default".
type Ref struct {
	APIVersion string `json:"apiVersion"`
	Kind       string `json:"kind"`
	Namespace  string `json:"namespace,omitempty"`
	Name       string `json:"name"`
}

func (r Ref) String() string {
	if r.Namespace == "" {
		return r.Kind + " " + r.Name
	}
	return r.Kind + " " + r.Namespace + "/" + r.Name
}

func (r Ref) IsSecret() bool { return r.APIVersion == "v1" && r.Kind == "Secret" }

// ServerAddress stands for the address of the server that creates an object.
const ServerAddress = "$SERVER_ADDRESS"

type Object struct {
	Ref
	Body json.RawMessage `json:"body"`
	// Addressed says that ServerAddress in Body is to be replaced.
	Addressed bool `json:"addressed,omitempty"`
}

// Wait ends when the condition Until of an object is True, or when someone has deleted what the step made.
type Wait struct {
	Ref
	// Until is a condition's type. A DaemonSet, which has none, is Available with its first pod.
	Until string `json:"until"`
	// Failed are the conditions that tell of a failure, on the object or on its cause.
	Failed []Condition `json:"failed,omitempty"`
	// Cause is the step's object from which a controller makes the awaited one. It is zero where the two are the same.
	Cause Ref `json:"cause,omitzero"`
}

type Condition struct {
	Type   string `json:"type"`
	Status string `json:"status"`
}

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
