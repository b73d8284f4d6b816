package base

import (
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/prole-image/prole-image/internal/lib/download"
	"github.com/prole-image/prole-image/internal/project/lock"
)

// dense is an image that packs so badly that half of the download holds its start.
func dense(seed byte) []byte {
	data := image(seed)
	_, _ = rand.NewChaCha8([32]byte{seed}).Read(data[:3<<19])
	_, _ = rand.NewChaCha8([32]byte{seed, 1}).Read(data[2<<20 : 7<<19])
	return data
}

func packed(t *testing.T, data []byte, container string) []byte {
	file, _ := os.ReadFile(pack(t, data, containers[container]))
	return file
}

// arrival is one base that is downloaded and copied.
type arrival struct {
	*testing.T
	cache *download.Cache
	dst   *os.File
	// unpacks counts the bars of unpacking.
	unpacks atomic.Int32
}

func newArrival(t *testing.T) *arrival { return &arrival{T: t, cache: newCache(t), dst: output(t)} }

// copy gives the checksum of expected in the URL, unless that is nil.
func (a *arrival) copy(ctx context.Context, expected []byte, serve http.HandlerFunc) error {
	mux := http.NewServeMux()
	mux.Handle("/base", serve)
	server := httptest.NewServer(mux)
	defer server.Close()
	url := server.URL + "/base"
	if expected != nil {
		url += fmt.Sprintf("#sha256=%x", sha256.Sum256(expected))
	}
	client := &download.Client{RetryDelay: time.Millisecond, Progress: func(name string, _ int64) download.Bar {
		if strings.HasPrefix(name, "unpack") {
			a.unpacks.Add(1)
		}
		return &bar{}
	}}
	pins := &lock.Lock{Bases: map[string]lock.Base{}}
	b, err := Resolve(ctx, url, Options{Client: client, Cache: a.cache, Lock: pins, Copy: a.dst})
	if err != nil {
		return err
	}
	defer b.Close()
	return b.CopyTo(ctx, a.dst)
}

// awaitStart returns once the copy begins as want does.
func (a *arrival) awaitStart(want []byte) {
	head := make([]byte, headSize)
	for deadline := time.Now().Add(time.Minute); time.Now().Before(deadline); time.Sleep(5 * time.Millisecond) {
		if _, _ = a.dst.ReadAt(head, 0); bytes.HasPrefix(want, head) {
			return
		}
	}
	a.Error("nothing was unpacked before the download ended")
}

func (a *arrival) wantCopy(err error, want []byte, unpacks int32) {
	a.Helper()
	if got, _ := os.ReadFile(a.dst.Name()); err != nil || !bytes.Equal(got, want) || a.unpacks.Load() != unpacks {
		a.Errorf("got %v, and %d of %d bytes from %d unpacks", err, len(got), len(want), a.unpacks.Load())
	}
}

// wantCached compares the files of the cache's entries, as KIND/NAME.
func (a *arrival) wantCached(want ...string) {
	a.Helper()
	paths, _ := filepath.Glob(filepath.Join(a.cache.Dir(), "*", "*", "data*"))
	for i, path := range paths {
		paths[i] = filepath.Base(filepath.Dir(filepath.Dir(path))) + "/" + filepath.Base(path)
	}
	if !slices.Equal(paths, want) {
		a.Errorf("the cache holds %q, want %q", paths, want)
	}
}

func send(w http.ResponseWriter, data []byte) {
	_, _ = w.Write(data)
	_ = http.NewResponseController(w).Flush()
}

func TestADownloadIsUnpackedAsItArrives(t *testing.T) {
	want := dense(1)
	for name := range containers {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			a, file := newArrival(t), packed(t, want, name)
			err := a.copy(t.Context(), nil, func(w http.ResponseWriter, _ *http.Request) {
				send(w, file[:len(file)-1000])
				if name != "raw" && name != "zip" {
					a.awaitStart(want)
				}
				send(w, file[len(file)-1000:])
			})
			if name == "raw" {
				a.wantCopy(err, want, 0)
				return
			}
			a.wantCopy(err, want, 1)
			a.wantCached("download/data", "unpacked/data")
			a.dst = output(t)
			a.wantCopy(a.copy(t.Context(), file, http.NotFound), want, 1)
		})
	}
}

func TestWhatFailsItsChecksumIsNotCached(t *testing.T) {
	other := dense(2)
	for _, name := range []string{"xz", "xz blocks", "zstd", "qcow2"} {
		a, file := newArrival(t), packed(t, other, name)
		err := a.copy(t.Context(), []byte("another file"), func(w http.ResponseWriter, _ *http.Request) {
			send(w, file)
			a.awaitStart(other)
		})
		if !errors.Is(err, download.ErrChecksum) {
			t.Errorf("%s: got %v", name, err)
		}
		a.wantCached()
	}
}

func TestDamageThatWasPublishedIsNamed(t *testing.T) {
	good := packed(t, dense(1), "xz blocks")
	for _, at := range []int{14, len(good) / 2, len(good) - 20} { // a block's header, its data, and the index
		a, file := newArrival(t), bytes.Clone(good)
		file[at] ^= 1
		err := a.copy(t.Context(), file, func(w http.ResponseWriter, _ *http.Request) { send(w, file) })
		if err == nil || !strings.Contains(err.Error(), "xz data is cut short or damaged") {
			t.Errorf("byte %d: got %v", at, err)
		}
		a.wantCached("download/data")
	}
}

func TestUnpackingFollowsADownloadThatIsCut(t *testing.T) {
	want, stale := dense(1), dense(2)
	file, staleFile := packed(t, want, "xz blocks"), packed(t, stale, "xz blocks")
	whole := func(w http.ResponseWriter, r *http.Request) {
		http.ServeContent(w, r, "", time.Time{}, bytes.NewReader(file))
	}
	// cutOnce sends half of first, which holds the start of an image, and later the right file.
	cutOnce := func(a *arrival, first, start []byte, cut func()) http.HandlerFunc {
		var asked atomic.Bool
		return func(w http.ResponseWriter, r *http.Request) {
			if asked.Swap(true) {
				whole(w, r)
				return
			}
			send(w, first[:len(first)/2])
			a.awaitStart(start)
			cut()
			panic(http.ErrAbortHandler)
		}
	}
	t.Run("and goes on", func(t *testing.T) {
		a := newArrival(t)
		a.wantCopy(a.copy(t.Context(), file, cutOnce(a, file, want, func() {})), want, 1)
	})
	for name, expected := range map[string][]byte{"with a checksum": file, "with none": nil} {
		t.Run("and was of another file, "+name, func(t *testing.T) {
			a := newArrival(t)
			a.wantCopy(a.copy(t.Context(), expected, cutOnce(a, staleFile, stale, func() {})), want, 2)
			a.wantCached("download/data", "unpacked/data")
		})
	}
	t.Run("by the user, and goes on in the next run", func(t *testing.T) {
		a := newArrival(t)
		ctx, cancel := context.WithCancel(t.Context())
		if err := a.copy(ctx, file, cutOnce(a, file, want, cancel)); !errors.Is(err, context.Canceled) {
			t.Errorf("got %v", err)
		}
		a.wantCached("download/data.part", "download/data.part.validator")
		a.wantCopy(a.copy(t.Context(), file, func(w http.ResponseWriter, r *http.Request) {
			if r.Header.Get("Range") == "" {
				t.Error("the download began again")
			}
			whole(w, r)
		}), want, 2)
	})
}

func FuzzLeadingXZBlocks(f *testing.F) {
	seed, _ := os.ReadFile(pack(f, bytes.Repeat([]byte("disk"), 4096), "xz -0 -T2 --block-size=4096 <disk.img >out"))
	f.Add(seed)
	f.Fuzz(func(t *testing.T, data []byte) {
		at := int64(0)
		for b := range leadingXZBlocks(bytes.NewReader(data), maxWindow) {
			if b.at <= at || b.packed <= 0 || b.size <= 0 || b.off < 0 {
				t.Fatalf("after byte %d comes %+v", at, b)
			}
			at = b.at
		}
	})
}
