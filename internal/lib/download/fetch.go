package download

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"hash"
	"io"
	"io/fs"
	"net/http"
	"os"
	"path"
	"path/filepath"
	"strings"
	"sync"

	"github.com/prole-image/prole-image/internal/lib/atomicfile"
	"github.com/prole-image/prole-image/internal/lib/hint"
)

const (
	partSuffix = ".part"
	// validatorSuffix names the file that says which version a partial download is of.
	validatorSuffix = ".validator"
)

type File struct {
	URL string
	// Sum is what the content must have. If it is empty, any content is taken.
	Sum   Sum
	Limit int64
	// Follow, if set, works on the file while it arrives, and the download waits for it to return.
	// If the download has to begin again, its context ends and it is called anew.
	Follow func(context.Context, *Arriving)
}

// Save makes dest hold the file, whole and checked or not at all. It asks for
// nothing if dest has the right content already. Two processes must not save to one path.
func (c *Client) Save(ctx context.Context, file File, dest string, perm fs.FileMode) error {
	if file.Sum != "" && file.Sum.holds(dest) {
		return os.Chmod(dest, perm)
	}
	if err := atomicfile.MkdirAll(filepath.Dir(dest), 0o755); err != nil {
		return err
	}
	part := dest + partSuffix
	if _, err := c.fetch(ctx, file, part); err != nil {
		return err
	}
	return publish(part, dest, perm)
}

// publish gives a finished file its mode and its name, durably.
func publish(part, dest string, perm fs.FileMode) error {
	if err := os.Chmod(part, 0o600); err != nil {
		return err
	}
	f, err := os.OpenFile(part, os.O_RDWR, 0)
	if err != nil {
		return err
	}
	if err := errors.Join(f.Chmod(perm), f.Sync(), f.Close()); err != nil {
		return err
	}
	return atomicfile.Rename(part, dest)
}

// transfer is a download in progress, which may have begun in an earlier run.
type transfer struct {
	File
	part *os.File
	// hash covers the first size bytes of part.
	hash      hash.Hash
	size      int64
	validator string
	// furthest is the greatest size so far, and shown how much the bar has been told.
	furthest, shown int64
	bar             Bar
	arriving        *Arriving // nil unless a follower runs
}

// fetch completes the file at part and returns its checksum. After a failure,
// part is kept only if another run could go on from it.
func (c *Client) fetch(ctx context.Context, file File, part string) (Sum, error) {
	f, err := os.OpenFile(part, os.O_RDWR|os.O_CREATE, 0o600)
	if err != nil {
		return "", err
	}
	t := &transfer{File: file, part: f, hash: file.Sum.newHash()}
	t.size, err = io.Copy(t.hash, f)
	if err != nil {
		return "", errors.Join(err, f.Close())
	}
	if saved, err := os.ReadFile(part + validatorSuffix); err == nil && !bytes.ContainsAny(saved, "\x00\r\n") {
		t.validator = string(saved)
	}
	if sumOf(t.hash) != file.Sum {
		err = c.retry(ctx, file.URL, func(r *request) error { return t.attempt(ctx, r) })
	}
	if t.bar != nil {
		t.bar.Done()
	}
	var checked Sum
	if err == nil {
		checked = sumOf(t.hash)
	}
	t.unfollow(checked)
	_, mayResume := errors.AsType[transient](err)
	mayResume = (mayResume || ctx.Err() != nil) && t.size > 0
	if closeErr := f.Close(); err == nil {
		err = closeErr
	}
	if err == nil || !mayResume {
		_ = os.Remove(part + validatorSuffix)
	}
	if err != nil && !mayResume {
		_ = os.Remove(part)
	}
	return checked, err
}

func (t *transfer) attempt(ctx context.Context, r *request) error {
	r.checked = t.Sum != ""
	// With neither, nothing would show that the two halves are of different files.
	ranged := t.size > 0 && (t.validator != "" || t.Sum != "")
	if ranged {
		r.header.Set("Range", fmt.Sprintf("bytes=%d-", t.size))
		if t.validator != "" {
			r.header.Set("If-Range", t.validator)
		}
	}
	resp, err := r.send(ctx)
	if err != nil {
		return err
	}
	defer resp.Body.Close()

	body := bufio.NewReaderSize(resp.Body, 256<<10)
	resumed := ranged && resp.StatusCode == http.StatusPartialContent &&
		strings.HasPrefix(resp.Header.Get("Content-Range"), fmt.Sprintf("bytes %d-", t.size))
	switch {
	case resumed:
	case resp.StatusCode == http.StatusOK:
		if head, _ := body.Peek(512); IsHTML(head) {
			return hint.With(errors.New("the server sent a web page instead of the file"), PortalHint)
		}
		if err := t.restart(validatorOf(resp.Header)); err != nil {
			return err
		}
	case ranged && (resp.StatusCode == http.StatusPartialContent ||
		resp.StatusCode == http.StatusRequestedRangeNotSatisfiable):
		return t.again(errors.New("the server cannot go on from where the download stopped"))
	default:
		return statusError(resp)
	}

	total := totalOf(resp)
	if total > t.Limit {
		return tooLarge(t.Limit)
	}
	if t.bar == nil && r.client.Progress != nil {
		t.bar = r.client.Progress(path.Base(r.url.Path), total)
	}
	t.follow(ctx, total)
	before := max(t.furthest, t.size)
	err = t.receive(body, total)
	r.advanced, t.furthest = t.size > before, max(before, t.size)
	if err != nil {
		return err
	}
	return t.check(resumed)
}

func (t *transfer) receive(body io.Reader, total int64) error {
	buf := make([]byte, 256<<10)
	for {
		n, readErr := body.Read(buf)
		if t.size+int64(n) > t.Limit {
			return tooLarge(t.Limit)
		}
		if _, err := t.part.WriteAt(buf[:n], t.size); err != nil {
			return hint.With(err, "check the free space in %s", filepath.Dir(t.part.Name()))
		}
		t.hash.Write(buf[:n])
		t.size += int64(n)
		if a := t.arriving; a != nil {
			a.update(func() { a.size = t.size })
		}
		if t.bar != nil && t.size > t.shown {
			t.bar.Add(t.size - t.shown)
			t.shown = t.size
		}
		if errors.Is(readErr, io.EOF) && t.size >= total {
			return nil
		}
		if readErr != nil {
			return transient{fmt.Errorf("the download was cut short after %d bytes: %w", t.size, readErr)}
		}
	}
}

func (t *transfer) check(resumed bool) error {
	if t.size == 0 {
		return errors.New("the server sent an empty file")
	}
	got := sumOf(t.hash)
	if t.Sum == "" || got == t.Sum {
		return nil
	}
	err := fmt.Errorf("%w: expected %s, got %s", ErrChecksum, t.Sum, got)
	if resumed {
		return t.again(err) // the fault may be in the part that was kept
	}
	return hint.With(err, "the file was damaged on the way, or replaced on the server; try again")
}

// again drops what has been fetched, and asks for another attempt.
func (t *transfer) again(why error) error {
	if err := t.restart(""); err != nil {
		return err
	}
	return transient{why}
}

func (t *transfer) restart(validator string) error {
	t.unfollow("")
	t.hash.Reset()
	t.size, t.validator = 0, validator
	if err := t.part.Truncate(0); err != nil {
		return err
	}
	return os.WriteFile(t.part.Name()+validatorSuffix, []byte(validator), 0o600)
}

// validatorOf returns what If-Range may hold, which a weak ETag may not.
func validatorOf(h http.Header) string {
	if tag := h.Get("ETag"); strings.HasPrefix(tag, `"`) {
		return tag
	}
	return h.Get("Last-Modified")
}

// totalOf returns the size of the whole file, or -1.
func totalOf(resp *http.Response) int64 {
	if resp.StatusCode == http.StatusOK {
		return resp.ContentLength
	}
	var first, last, total int64
	if _, err := fmt.Sscanf(resp.Header.Get("Content-Range"), "bytes %d-%d/%d", &first, &last, &total); err != nil {
		return -1
	}
	return total
}

// Bar shows the progress of one transfer. Its methods are never called concurrently.
type Bar interface {
	Add(n int64)
	// Done ends the bar, whether or not it is full.
	Done()
}

// Progress starts a bar. A total of -1 is unknown.
type Progress func(name string, total int64) Bar

// Meter is a bar that several goroutines may move, and that stops at its total. The zero value shows nothing.
type Meter struct {
	mu   sync.Mutex
	bar  Bar
	left int64
}

// Meter starts a bar whose total is known. p may be nil.
func (p Progress) Meter(name string, total int64) *Meter {
	if p == nil {
		return &Meter{}
	}
	return &Meter{bar: p(name, total), left: total}
}

func (m *Meter) Add(n int64) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if step := min(n, m.left); step > 0 {
		m.left -= step
		m.bar.Add(step)
	}
}

// Done ends the bar. Later calls of Add do nothing.
func (m *Meter) Done() {
	if m.bar == nil {
		return
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.left = 0
	m.bar.Done()
}
