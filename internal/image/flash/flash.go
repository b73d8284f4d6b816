// Package flash writes an image to disks.
//
// Opening the image and the targets makes every check, and changes nothing.
// Only Write does. When unsure, it stops and says why.
package flash

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"

	"github.com/prole-image/prole-image/internal/lib/hint"
)

// Stage is what is being done to a target.
type Stage string

// The stages. A target ends in Done or Failed.
const (
	Writing   Stage = "writing"
	Verifying Stage = "verifying"
	Done      Stage = "done"
	Failed    Stage = "failed"
)

type Options struct {
	// SkipVerify leaves out the test of a target's capacity, and the reading back.
	SkipVerify bool
	// SkipCompare writes also what a target holds already.
	SkipCompare bool
	// Progress, if set, is told how many of the image's Used bytes a stage has
	// dealt with on the target with this index. It is never called concurrently.
	Progress func(target int, stage Stage, done int64)
}

// Write erases the targets and puts the image on them, from one read of it. It
// returns an error or nil for each target; one that fails does not stop the rest.
func Write(ctx context.Context, image *Image, targets []*Target, o Options) []error {
	errs := make([]error, len(targets))
	source := newFeed(image, len(targets))
	var samples []patch
	if !o.SkipCompare {
		samples = image.samples(ctx)
	}
	var reporting sync.Mutex
	var jobs sync.WaitGroup
	for i, target := range targets {
		j := &job{
			Target: target, image: image, feed: source, queue: source.queues[i], samples: samples,
			verifies: !o.SkipVerify, buf: aligned(windowSize),
		}
		j.report = func(stage Stage, done int64) {
			if o.Progress != nil {
				reporting.Lock()
				defer reporting.Unlock()
				o.Progress(i, stage, done)
			}
		}
		jobs.Go(func() { errs[i] = j.run(ctx) })
	}
	source.run(ctx)
	jobs.Wait()
	return errs
}

// job is the flashing of one target.
type job struct {
	*Target
	image    *Image
	feed     *feed
	queue    <-chan *window
	samples  []patch
	verifies bool
	report   func(stage Stage, done int64)

	// buf takes what is read from the target.
	buf []byte
	// body is as much of the image's as the target has so far.
	body []piece
	// suspects is nil unless the target is compared before each write.
	suspects suspects
	// tables is what is written after the body, in order: the name and the partition tables.
	tables []patch
}

// patch is bytes that belong at a place on the target.
type patch struct {
	at   int64
	data []byte
}

func (p patch) span() span { return span{p.at, p.at + int64(len(p.data))} }

func (j *job) run(ctx context.Context) error {
	j.report(Writing, 0)
	steps := []func(context.Context) error{j.checkSameMedium, j.eraseEdges, j.writeBody, j.writeTables, j.verify}
	for _, step := range steps {
		err := ctx.Err()
		if err == nil {
			err = step(ctx)
		}
		if err != nil {
			j.report(Failed, 0)
			j.leaveFeed()
			return fmt.Errorf("flash %s: %w", j.Path, j.withdraw(ctx, err))
		}
	}
	j.flashed = true
	j.report(Done, j.image.Used)
	return nil
}

// leaveFeed lets go of the rest of the body, so that the other targets get it.
func (j *job) leaveFeed() {
	j.feed.hungry.Add(-1)
	for w := range j.queue {
		<-w.ready
		w.users.Done()
	}
}

// withdraw takes the tables off a target that has failed, so that nothing boots
// from it. One whose verification was merely interrupted keeps them.
func (j *job) withdraw(ctx context.Context, failure error) error {
	if j.tables != nil && ctx.Err() == nil && j.eraseTables() != nil {
		return fmt.Errorf("%w; it may look complete, but do not use it", failure)
	}
	return failure
}

func (j *job) eraseTables() error {
	for _, p := range j.tables {
		if err := j.device.write(aligned(len(p.data)), p.at); err != nil {
			return err
		}
	}
	return j.device.sync()
}

// checkSameMedium notices a card that was swapped while the question was on the screen.
func (j *job) checkSameMedium(context.Context) error {
	now, err := j.device.sample()
	if err == nil && !bytes.Equal(now, j.sample) {
		return hint.With(errors.New("its content has changed since it was looked at, so it was left alone"),
			"run this again, and check what it lists")
	}
	return err
}

// eraseEdges ends all that the disk was known as: both copies of a partition
// table, and the marks of a filesystem or an array that filled it.
func (j *job) eraseEdges(context.Context) error {
	size := j.device.size
	zeros := aligned(int(min(edge, size)))
	if err := j.device.write(zeros, 0); err != nil {
		return err
	}
	if j.verifies {
		if err := checkCapacity(j.device); err != nil {
			return err
		}
	}
	if err := j.device.write(zeros, size-int64(len(zeros))); err != nil {
		return err
	}
	return j.device.sync()
}

func (j *job) writeBody(ctx context.Context) error {
	if holdsMost(j.device, j.samples) {
		j.suspects = newSuspects()
	}
	var done int64
	for w := range j.queue {
		<-w.ready
		err := w.err
		for i := 0; i < len(w.pieces) && err == nil; i++ {
			err = j.writePiece(w, w.pieces[i])
			done += w.pieces[i].length()
		}
		w.users.Done()
		if err := cmp.Or(err, ctx.Err()); err != nil {
			return err
		}
		j.report(Writing, done)
	}
	if err := ctx.Err(); err != nil {
		return err // the feed stopped short
	}
	if err := j.image.checkUnchanged(); err != nil {
		return err
	}
	return j.device.sync()
}

// writePiece leaves out what is past the end of the target, which is in no partition.
func (j *job) writePiece(w *window, p piece) error {
	if p.start >= j.device.size {
		return nil
	}
	if p.end > j.device.size {
		p.end = j.device.size
		p.digests = digestsOf(w.bytesOf(p.span))
	}
	j.body = append(j.body, p)
	parts := []piece{p}
	if j.suspects != nil {
		parts = j.differences(p, w.bytesOf(p.span))
	}
	for _, part := range parts {
		if err := j.device.write(w.bytesOf(part.span), part.start); err != nil {
			return err
		}
	}
	return nil
}

// writeTables makes the disk one that can be mounted and booted. The first
// block goes on its own, after all else is safe.
func (j *job) writeTables(context.Context) error {
	head := alignedCopy(j.image.head)
	j.tables = j.image.name.with(j.Name)
	if j.image.gpt != nil {
		backup := j.image.gpt.fit(head, j.device.size)
		j.tables = append(j.tables, patch{j.device.size - int64(len(backup)), alignedCopy(backup)})
	}
	j.tables = append(j.tables, patch{block, head[block:]}, patch{0, head[:block]})
	for _, p := range j.tables {
		if err := j.device.write(p.data, p.at); err != nil {
			return err
		}
		if err := j.device.sync(); err != nil {
			return err
		}
	}
	j.report(Writing, j.image.Used)
	return nil
}
